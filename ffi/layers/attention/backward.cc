// Each block of keys meets every block of queries, and the scores are computed again.
#include <cmath>
#include <utility>
#include <vector>

#include "gemm/blocking.h"
#include "gemm/weights.h"
#include "layers/attention/blocks.h"
#include "layers/attention/short_heads.h"
#include "layers/attention/tuning.h"

namespace jax_xsmm {
namespace {

// float32 sums that start at zero, or nothing.
class Sums {
 public:
  Sums(bool wanted, Index rows, Index width) : buffer_(wanted * rows * width), width_(width) {
    std::fill_n(buffer_.as(), wanted * rows * width, 0);
  }

  explicit operator bool() const { return bool(buffer_.pointer()); }
  Matrix From(Index row) const { return {buffer_.pointer() + row * width_, width_}; }

 private:
  const Scratch buffer_;
  const Index width_;
};

// Some keys, packed for their three products, and their gradients so far.
struct KeyBlock {
  Index first, keys;
  Weights for_scores, for_dweights, for_dquery;
  Sums dkey, dvalue;
};

class Backward {
 public:
  Backward(const KeyHead& head, const AttentionGradients& gradients, Team& team)
      : head_(head),
        backend_(head.backend),
        attention_(head.attention),
        gradients_(gradients),
        team_(team),
        moves_scores_(gradients.dquery || gradients.dkey || gradients.dbias),
        threads_(IsOneSum(gradients.dbias) ? 1 : std::clamp<Index>(head.blocks(), 1, team.size())),
        block_keys_(EvenPiece(attention_.keys, MostKeys(), kPanel)),
        means_(moves_scores_ * head.blocks() * head.block_rows()),
        dquery_(bool(gradients.dquery), head.blocks() * head.block_rows(), attention_.depth) {}

  void Run() const {
    if (moves_scores_) {
      ForEachMember([&](const QueryBlock& block, Index member, Index row) {
        backend_.attention.dot_rows(block.In(gradients_.y, member), block.In(gradients_.dy, member), block.queries(),
                                    attention_.width, means_.as() + row);
      });
    }
    std::vector<const KeyBlock*> wave;
    for (Index first = 0; first < attention_.keys; first += threads_ * block_keys_) RunWave(first, wave);
    if (dquery_) {
      ForEachMember([&](const QueryBlock& block, Index member, Index row) {
        backend_.convert(dquery_.From(row), block.In(gradients_.dquery, member), block.queries(), attention_.depth);
      });
    }
  }

 private:
  static bool IsOneSum(const Table& table) { return table && !table.query && !table.key; }

  Index MostKeys() const {
    if (threads_ == 1) return kMostGradientKeys;
    return std::clamp(RoundUp(attention_.keys / (kKeyBlocksPerThread * threads_), kPanel), 4 * kPanel,
                      kMostGradientKeys);
  }

  void ForEachMember(FunctionRef<void(const QueryBlock&, Index, Index)> body) const {
    team_.For(head_.blocks(), [&](Index index) {
      const QueryBlock block(head_, index);
      for (Index member = 0; member < attention_.group(); ++member) {
        body(block, member, index * head_.block_rows() + member * block.queries());
      }
    });
  }

  // Gives each thread a block of keys. They take the blocks of queries in turns, so that no two add to one sum.
  void RunWave(Index first, std::vector<const KeyBlock*>& wave) const {
    if (first >= attention_.keys || Index(wave.size()) == threads_) {
      for (Index turn = 0; turn < threads_; ++turn) {
        team_.For(wave.size(), [&](Index own) {
          for (Index index = (own + turn) % threads_; index < head_.blocks(); index += threads_)
            Meet(*wave[own], index);
        });
      }
      return;
    }
    const Index keys = std::min(block_keys_, attention_.keys - first), depth = attention_.depth,
                width = attention_.width;
    const Matrix key = head_.Of(attention_.key).From(first, 0), value = head_.Of(attention_.value).From(first, 0);
    const auto packed = [&](bool is_used, const Operand& operand, Weights::Shape shape) {
      const auto format = is_used ? std::optional(PanelFormat(backend_, attention_.compute)) : std::nullopt;
      return Weights(backend_, team_, operand, shape, format);
    };
    const KeyBlock block{first,
                         keys,
                         packed(true, Operand::ByRows(key), {depth, keys}),
                         packed(moves_scores_, Operand::ByRows(value), {width, keys}),
                         packed(bool(dquery_), Operand::ByColumns(key), {keys, depth}),
                         {bool(gradients_.dkey), keys, depth},
                         {bool(gradients_.dvalue), keys, width}};
    wave.push_back(&block);
    RunWave(first + keys, wave);
    wave.pop_back();
    if (block.dkey) backend_.convert(block.dkey.From(0), head_.Of(gradients_.dkey).From(first, 0), keys, depth);
    if (block.dvalue) backend_.convert(block.dvalue.From(0), head_.Of(gradients_.dvalue).From(first, 0), keys, width);
  }

  void Meet(const KeyBlock& keys, Index index) const {
    const QueryBlock block(head_, index);
    const Index rows = block.rows(), depth = attention_.depth, width = attention_.width;
    const Index first_row = index * head_.block_rows(), size = rows * PaddedStride(keys.keys);
    const Scratch query_buffer(rows * depth, attention_.compute), dy_buffer(rows * width, attention_.compute);
    const Scratch weight_buffer(size), gradient_buffer(moves_scores_ * size);
    Matrix queries, dy;
    bool is_gathered = false;

    block.ForEachSpan(keys.first, keys.first + keys.keys, keys.keys, [&](const Span& span) {
      if (!std::exchange(is_gathered, true)) {
        queries = block.Gather(attention_.query, query_buffer.pointer(), depth);
        dy = block.Gather(gradients_.dy, dy_buffer.pointer(), width);
      }
      const Index key = span.first - keys.first, stride = PaddedStride(span.keys);
      if (span.alike) return AddAlike(block, span, dy, keys.dvalue.From(key));
      const Matrix weights{weight_buffer.pointer(), stride}, gradients{gradient_buffer.pointer(), stride};
      Product(queries, keys.for_scores.From(0, key), weights, rows, span.keys, depth, Start::kZero);
      if (gradients) Product(dy, keys.for_dweights.From(0, key), gradients, rows, span.keys, width, Start::kZero);
      for (Index member = 0; member < attention_.group(); ++member) {
        const float* const means = (means_.pointer() + (first_row + member * block.queries())).as<float>();
        backend_.attention.weigh_backward(block.ScoresOf(member, span, weights), block.In(gradients, member), means,
                                          block.In(gradients_.dbias, member));
      }
      if (keys.dvalue) AddOverRows(weights, dy, keys.dvalue.From(key), span.keys, width, rows);
      if (keys.dkey) AddOverRows(gradients, queries, keys.dkey.From(key), span.keys, depth, rows);
      if (!dquery_) return;
      Product(gradients, keys.for_dquery.From(0, 0).From(0, key), dquery_.From(first_row), rows, depth, span.keys,
              Start::kAdd);
    });
  }

  void Product(Matrix left, const Operand& right, Matrix out, Index rows, Index columns, Index depth,
               Start start) const {
    Team alone;
    Multiply(backend_, alone, {rows, columns, depth, 1, attention_.compute, Operand::ByRows(left), right, out, start});
  }

  // sums[keys, width] += the transpose of left[rows, keys] times right[rows, width].
  void AddOverRows(Matrix left, Matrix right, Matrix sums, Index keys, Index width, Index rows) const {
    const Gemm gemm{keys, width,      rows, 1, attention_.compute, Operand::ByColumns(left), Operand::ByColumns(right),
                    sums, Start::kAdd};
    Team alone;
    attention_.compute == Type::kF32 ? MultiplyBlock(backend_, gemm) : Multiply(backend_, alone, gemm);
  }

  // The scores do not move, and every value gets the same gradient.
  void AddAlike(const QueryBlock& block, const Span& span, Matrix dy, Matrix dvalue) const {
    if (!dvalue || attention_.scoring.drops_shut) return;
    const Index width = attention_.width;
    const Scratch weights(block.rows());
    const Sums total(true, 1, width);
    for (Index row = 0; row < block.rows(); ++row) {
      const RowSoftmax softmax = block.Softmax(row / block.queries())[row % block.queries()];
      const float exponent = attention_.scoring.fill - softmax.largest;
      weights.as()[row] = exponent < kLeastExponent ? 0 : std::exp(exponent) / softmax.sum;
    }
    AddOverRows({weights.pointer(), 1}, dy, total.From(0), 1, width, block.rows());
    backend_.combine(BinaryOp::kAdd, dvalue, 1, {total.From(0).origin, 0}, 1, span.keys, width);
  }

  const KeyHead& head_;
  const Backend& backend_;
  const Attention& attention_;
  const AttentionGradients& gradients_;
  Team& team_;
  const bool moves_scores_;
  const Index threads_, block_keys_;
  const Scratch means_;  // For each row, of the weights' gradients under the weights. That is y times dy.
  const Sums dquery_;
};

}  // namespace

void AttentionBackward(const Backend& backend, Team& team, const Attention& attention,
                       const AttentionGradients& gradients) {
  if (HasShortHeads(attention)) return ShortHeadsBackward(backend, team, attention, gradients);
  // Those that add to one bias's gradient run one after another.
  const Table& dbias = gradients.dbias;
  const Index examples = dbias && !dbias.example ? attention.examples : 1;
  const Index key_heads = dbias && !dbias.head ? attention.key_heads : 1;
  if (attention.examples == 0 || attention.key_heads == 0) return;
  const Index across = attention.key_heads / key_heads;
  team.Split(attention.examples / examples * across, [&](Index part, Team& share) {
    for (Index example = part / across; example < part / across + examples; ++example) {
      for (Index key_head = part % across; key_head < part % across + key_heads; ++key_head) {
        const Index index = example * attention.key_heads + key_head;
        const KeyHead head(backend, attention, index,
                           attention.softmax + index * attention.group() * attention.queries);
        Backward(head, gradients, share).Run();
      }
    }
  });
}

}  // namespace jax_xsmm
