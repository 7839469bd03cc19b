#include <cfloat>
#include <cmath>
#include <cstring>

#include "gemm/blocking.h"
#include "gemm/weights.h"
#include "layers/attention/blocks.h"
#include "layers/attention/short_heads.h"
#include "layers/attention/tuning.h"

namespace jax_xsmm {
namespace {

// One key head. Its keys and values are packed once, and each block of queries runs through them.
class Forward {
 public:
  Forward(const KeyHead& head, Team& team)
      : backend_(head.backend),
        attention_(head.attention),
        most_keys_(RoundUp(std::min(attention_.keys, CeilDiv(kBlockScores, head.block_rows())), kPanel)),
        keys_(backend_, team, Operand::ByRows(head.Of(attention_.key)), {attention_.depth, attention_.keys}, Packing()),
        values_(backend_, team, Operand::ByColumns(head.Of(attention_.value)), {attention_.keys, attention_.width},
                Packing()) {}

  void Run(const QueryBlock& block, Heads y, Heads unrounded, Team& team) const {
    const Index rows = block.rows(), depth = attention_.depth, width = attention_.width, group = attention_.group();
    const Scratch query_buffer(rows * depth, attention_.compute), sum_buffer(rows * width);
    const Scratch product_buffer(rows * PaddedStride(most_keys_));
    const Matrix queries = block.Gather(attention_.query, query_buffer.pointer(), depth),
                 sums{sum_buffer.pointer(), width};
    std::fill_n(sum_buffer.as(), rows * width, 0);
    for (Index member = 0; member < group; ++member) {
      std::fill_n(block.Softmax(member), block.queries(), RowSoftmax{-FLT_MAX, 0});
    }

    block.ForEachSpan(0, attention_.keys, most_keys_, [&](const Span& span) {
      if (span.alike) return AddAlike(block, span, product_buffer.as(), sums, team);
      const Matrix products{product_buffer.pointer(), PaddedStride(span.keys)};
      Multiply(backend_, team,
               {rows, span.keys, depth, 1, attention_.compute, Operand::ByRows(queries), keys_.From(0, span.first),
                products});
      for (Index member = 0; member < group; ++member) {
        backend_.attention.weigh(block.ScoresOf(member, span, products), block.In(sums, member), width);
      }
      AddValues(products, rows, span, sums, team);
    });
    block.Finish(sums, y, unrounded);
  }

 private:
  // Few queries, as when decoding, read the keys where they lie, unless a backward pass must find the same scores.
  std::optional<Format> Packing() const {
    if (!attention_.softmax && attention_.queries * attention_.group() <= kStreamingRows) return {};
    return PanelFormat(backend_, attention_.compute);
  }

  void AddValues(Matrix weights, Index rows, const Span& span, Matrix sums, Team& team) const {
    Multiply(backend_, team,
             {rows, attention_.width, span.keys, 1, attention_.compute, Operand::ByRows(weights),
              values_.From(0, 0).From(0, span.first), sums, Start::kAdd});
  }

  // A row with no open key gets the mean of the values, which takes no product of rows by keys.
  void AddAlike(const QueryBlock& block, const Span& span, float* ones, Matrix sums, Team& team) const {
    const Index width = attention_.width;
    const Scratch total(width);
    std::fill_n(total.as(), width, 0), std::fill_n(ones, span.keys, 1);
    if (!attention_.scoring.drops_shut) AddValues({{ones}, span.keys}, 1, span, {total.pointer(), width}, team);
    for (Index row = 0; row < block.rows(); ++row) {
      RowSoftmax& softmax = block.Softmax(row / block.queries())[row % block.queries()];
      const float fill = attention_.scoring.fill, largest = std::max(softmax.largest, fill);
      if (fill - largest < kLeastExponent) continue;
      const float earlier = std::exp(softmax.largest - largest), weight = std::exp(fill - largest);
      float* const own = sums.Row(row).as<float>();
      for (Index i = 0; i < width; ++i) own[i] = own[i] * earlier + weight * total.as()[i];
      softmax = {largest, softmax.sum * earlier + weight * span.keys};
    }
  }

  const Backend& backend_;
  const Attention& attention_;
  const Index most_keys_;
  const Weights keys_, values_;
};

}  // namespace

void AttentionForward(const Backend& backend, Team& team, const Attention& attention, Heads y, Heads unrounded) {
  if (HasShortHeads(attention)) return ShortHeadsForward(backend, team, attention, y, unrounded);
  const Index rows = attention.group() * attention.queries;
  team.Split(rows ? attention.examples * attention.key_heads : 0, [&](Index index, Team& share) {
    const Scratch unsaved(attention.softmax ? 0 : rows * sizeof(RowSoftmax), Type::kU8);
    const KeyHead head(backend, attention, index,
                       attention.softmax ? attention.softmax + index * rows : unsaved.as<RowSoftmax>());
    const Forward forward(head, share);
    // The last blocks of a causal head are the longest, so they should not be the last to start.
    share.Split(head.blocks(),
                [&](Index block, Team& own) { forward.Run({head, head.blocks() - 1 - block}, y, unrounded, own); });
  });
}

}  // namespace jax_xsmm
