// Each pass takes a block that stays in the first cache: some whole rows, or a segment of a long one. Threads share the
// segments of a row when rows are few.
#include "layers/row_norm/rows.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "base/scratch.h"
#include "gemm/blocking.h"
#include "gemm/gradient_sums.h"

namespace jax_xsmm {
namespace {

constexpr Index kBlocksPerTask = 16;
constexpr Index kLeastLongRows = 8;  // That pay for gradients of their own.
constexpr Index kExamplesInFloat32 = 64;

// Part of an array as float32: where it lies, or else in a buffer.
class Floats {
 public:
  Floats(const Backend& backend, Pointer array, Index size, bool reads)
      : backend_(backend), array_(array), size_(size), buffer_(array && array.type != Type::kF32 ? size : 0) {
    if (reads && buffer_.pointer()) backend.convert({array}, {buffer_.pointer()}, 1, size);
  }

  float* data() const { return buffer_.pointer() ? buffer_.as() : array_.as<float>(); }
  void Write() const {
    if (buffer_.pointer()) backend_.convert({buffer_.pointer()}, {array_}, 1, size_);
  }

 private:
  const Backend& backend_;
  const Pointer array_;
  const Index size_;
  const Scratch buffer_;
};

struct Cut : RowLayout {
  Cut(const RowNorm& norm, const RowLayout& layout)
      : RowLayout(layout),
        rows(norm.examples * norm.groups),
        segments(CeilDiv(norm.row_size(), segment)),
        block_rows(std::clamp<Index>(kBlock / norm.row_size(), 1, most_rows)),
        task_rows(block_rows * CeilDiv(kBlocksPerTask, segments)) {}

  const Index rows, segments, block_rows, task_rows;
};

struct Block {
  Block(const Backend& backend, const RowNorm& norm, const Cut& cut, Index row, Index count, Index segment,
        const RowStatistics* statistics, Pointer result = {})
      : backend(backend),
        norm(norm),
        cut(cut),
        column(segment * cut.segment),
        start(row * norm.row_size() + column),
        size(count * std::min(cut.segment, norm.row_size() - column)),
        x(backend, norm.x + start, size, true),
        rows{count,
             size / count,
             row % norm.groups,
             norm.groups,
             norm.width(),
             x.data(),
             statistics,
             Column(norm.scale),
             Column(norm.bias),
             result && result.type == Type::kF32 ? result.as<float>() + start : x.data()} {}

  template <class T>
  T* Column(T* channels) const {
    return channels ? channels + column : nullptr;
  }
  Rows Scaled() const { return cut.scaled(norm, rows, room); }
  void Normalize(float* z) const {
    backend.rows.normalize(Scaled(), Floats(backend, norm.residual + start, size, true).data(), z);
  }

  const Backend& backend;
  const RowNorm& norm;
  const Cut& cut;
  const Index column, start, size;
  const Floats x;
  const Rows rows;
  mutable RowStatistics room[kBlockRows];
};

class Forward {
 public:
  Forward(const Backend& backend, const RowNorm& norm, const RowLayout& layout, float epsilon, Pointer y)
      : backend_(backend), norm_(norm), cut_(norm, layout), epsilon_(epsilon), y_(y) {}

  void Run(Team& team) const {
    team.Split(CeilDiv(cut_.rows, cut_.task_rows), [&](Index task, Team& share) {
      RowStatistics unsaved[kBlockRows];
      const Index end = std::min(cut_.rows, (task + 1) * cut_.task_rows);
      for (Index row = task * cut_.task_rows; row < end; row += cut_.block_rows) {
        RowStatistics* const statistics = norm_.statistics ? norm_.statistics + row : unsaved;
        cut_.segments == 1 ? RunRows(row, std::min(cut_.block_rows, end - row), statistics)
                           : RunLongRow(share, row, statistics);
      }
    });
  }

 private:
  // Sums in float32 will not do if they overflow, underflow, or are of values that differ only in their last bits.
  bool IsSound(float offset, float variance) const {
    return (offset * offset <= variance) & (variance + epsilon_ > 1e-30f) & (variance < 1e30f);
  }

  RowStatistics InDoublePrecision(Index row) const {
    const Index width = norm_.row_size();
    const Floats x(backend_, norm_.x + row * width, width, true);
    const double first = norm_.centred ? x.data()[0] : 0;
    double offset = 0, squares = 0;
    for (Index i = 0; i < width && norm_.centred; ++i) offset += x.data()[i] - first;
    const double mean = first + offset / width;
    for (Index i = 0; i < width; ++i) squares += (x.data()[i] - mean) * (x.data()[i] - mean);
    return StatisticsOf(mean, squares / width, epsilon_);
  }

  void RunRows(Index row, Index count, RowStatistics* statistics) const {
    const Block block(backend_, norm_, cut_, row, count, 0, statistics, y_);
    float centre[kBlockRows], offset[kBlockRows], squares[kBlockRows], inverse[kBlockRows];
    backend_.rows.moments(block.rows, norm_.centred, centre, offset, squares);
    int unsound = 0;
    for (Index i = 0; i < count; ++i) {
      squares[i] -= offset[i] * offset[i];
      inverse[i] = 1 / std::sqrt(squares[i] + epsilon_), unsound += !IsSound(offset[i], squares[i]);
    }
    for (Index i = 0; i < count; ++i) statistics[i] = {centre[i], offset[i], inverse[i]};
    for (Index i = 0; i < count && unsound; ++i) {
      if (!IsSound(offset[i], squares[i])) statistics[i] = InDoublePrecision(row + i);
    }
    Write(block);
  }

  void RunLongRow(Team& team, Index row, RowStatistics* statistics) const {
    struct Moments {
      double share, mean, variance;
      float offset;
    };
    std::vector<Moments> segments(cut_.segments);
    team.For(cut_.segments, [&](Index segment) {
      const Block block(backend_, norm_, cut_, row, 1, segment, nullptr, y_);
      float centre[kPanel], offset[kPanel], squares[kPanel];
      backend_.rows.moments(block.rows, norm_.centred, centre, offset, squares);
      segments[segment] = {double(block.size) / norm_.width(), double(*centre) + *offset,
                           *squares - double(*offset) * *offset, std::abs(*offset)};
    });
    double mean = segments[0].mean, variance = 0;
    float offset = 0;
    for (const Moments& one : segments) mean += one.share * (one.mean - segments[0].mean);
    for (const Moments& one : segments) {
      variance += one.share * (one.variance + (one.mean - mean) * (one.mean - mean));
      offset = std::max(offset, one.offset);
    }
    *statistics = IsSound(offset, variance) ? StatisticsOf(mean, variance, epsilon_) : InDoublePrecision(row);
    team.For(cut_.segments, [&](Index segment) { Write(Block(backend_, norm_, cut_, row, 1, segment, statistics)); });
  }

  void Write(const Block& block) const {
    const Floats y(backend_, y_ + block.start, block.size, false);
    block.Normalize(y.data());
    if (norm_.activation != Activation::kNone)
      backend_.epilogue({.activation = norm_.activation}, {{y.data()}}, 1, block.size);
    y.Write();
  }

  const Backend& backend_;
  const RowNorm& norm_;
  const Cut cut_;
  const float epsilon_;
  const Pointer y_;
};

// The gradient of the activation's input, in a block.
class Dz {
 public:
  Dz(const Block& block, Pointer dy)
      : dy_(block.backend, block.norm.activation == Activation::kNone ? dy + block.start : Pointer{}, block.size, true),
        made_(dy_.data() ? 0 : block.size) {
    if (dy_.data()) return;
    const Activation activation = block.norm.activation;
    const Matrix kept{made_.pointer()};
    block.Normalize(made_.as());
    if (activation != Activation::kRelu && !block.backend.activations[int(activation)].keeps_input) {
      block.backend.epilogue({.activation = activation}, kept, 1, block.size);
    }
    block.backend.epilogue_gradient({.activation = activation, .kept = kept}, {{dy + block.start}, kept}, 1,
                                    block.size);
  }

  float* data() const { return dy_.data() ? dy_.data() : made_.as(); }

 private:
  const Floats dy_;
  const Scratch made_;
};

class Backward {
 public:
  Backward(const Backend& backend, const RowNorm& norm, const RowLayout& layout, const RowNormGradients& gradients,
           int threads)
      : backend_(backend),
        norm_(norm),
        gradients_(gradients),
        cut_(norm, layout),
        parts_(std::clamp<Index>(cut_.rows / (cut_.segments == 1 ? cut_.block_rows : kLeastLongRows), 1, threads)),
        rows_in_float32_(layout.examples_in_float32 * norm.groups / cut_.block_rows * cut_.block_rows),
        in_one_sum_(parts_ == 1 && cut_.rows <= rows_in_float32_),
        dscale_(in_one_sum_ ? Pointer{} : gradients.dscale, norm.channels, parts_),
        dbias_(in_one_sum_ ? Pointer{} : gradients.dbias, norm.channels, parts_) {}

  void Run(Team& team) const {
    team.Split(parts_, [&](Index part, Team& share) { RunPart(part, share); });
    dscale_.Finish();
    dbias_.Finish();
  }

 private:
  void RunPart(Index part, Team& team) const {
    const Index channels = norm_.channels, padded = channels + kPanel;
    const Scratch dscale(gradients_.dscale ? padded : 0), dbias(gradients_.dbias ? padded : 0);
    const auto keep = [&](const Scratch& sums, const BiasSum& total, Pointer out) {
      if (!out) return;
      in_one_sum_ ? backend_.convert({sums.pointer()}, {out}, 1, channels)
                  : backend_.epilogue_gradient({}, {.dy = {sums.pointer()}, .dbias = total.Part(part)}, 1, channels);
    };
    const Index end = cut_.rows * (part + 1) / parts_;
    for (Index first = cut_.rows * part / parts_; first < end; first += rows_in_float32_) {
      for (float* sums : {dscale.as(), dbias.as()}) std::fill_n(sums, sums ? padded : 0, 0);
      for (Index row = first; row < std::min(end, first + rows_in_float32_); row += cut_.block_rows) {
        cut_.segments == 1 ? RunRows(row, std::min(cut_.block_rows, end - row), dscale.as(), dbias.as())
                           : RunLongRow(team, row, dscale.as(), dbias.as());
      }
      keep(dscale, dscale_, gradients_.dscale), keep(dbias, dbias_, gradients_.dbias);
    }
  }

  void RunRows(Index row, Index count, float* dscale, float* dbias) const {
    const Block block(backend_, norm_, cut_, row, count, 0, norm_.statistics + row, gradients_.dx);
    const Dz dz(block, gradients_.dy);
    float plain[kBlockRows], weighted[kBlockRows];
    cut_.gradient_sums(backend_, norm_, block.Scaled(), dz.data(), plain, weighted, dscale, dbias);
    Write(block, dz, plain, weighted);
  }

  void RunLongRow(Team& team, Index row, float* dscale, float* dbias) const {
    std::vector<std::pair<float, float>> segments(cut_.segments);
    team.For(cut_.segments, [&](Index segment) {
      const Block block(backend_, norm_, cut_, row, 1, segment, norm_.statistics + row, gradients_.dx);
      float plain[kPanel], weighted[kPanel];
      backend_.rows.gradient_sums(block.rows, Dz(block, gradients_.dy).data(), plain, weighted, block.Column(dscale),
                                  block.Column(dbias));
      segments[segment] = {*plain, *weighted};
    });
    double plain = 0, weighted = 0;
    for (const auto& one : segments) plain += one.first, weighted += one.second;
    team.For(cut_.segments, [&](Index segment) {
      const Block block(backend_, norm_, cut_, row, 1, segment, norm_.statistics + row);
      float own_plain = plain, own_weighted = weighted;
      Write(block, Dz(block, gradients_.dy), &own_plain, &own_weighted);
    });
  }

  void Write(const Block& block, const Dz& dz, float* plain, float* weighted) const {
    if (gradients_.dresidual) backend_.convert({{dz.data()}}, {gradients_.dresidual + block.start}, 1, block.size);
    if (!gradients_.dx) return;
    const Rows rows = block.Scaled();
    const float factor = 1.0f / norm_.row_size();
    for (Index i = 0; i < rows.count; ++i) plain[i] = norm_.centred ? plain[i] * factor : 0, weighted[i] *= factor;
    const Floats dx(backend_, gradients_.dx + block.start, block.size, false);
    backend_.rows.gradient(rows, dz.data(), plain, weighted, dx.data());
    dx.Write();
  }

  const Backend& backend_;
  const RowNorm& norm_;
  const RowNormGradients& gradients_;
  const Cut cut_;
  const Index parts_, rows_in_float32_;
  const bool in_one_sum_;
  const BiasSum dscale_, dbias_;
};

RowLayout PlainLayout(const RowNorm& norm) {
  return {EvenPiece(norm.width(), kBlock, kPanel), kBlockRows, kExamplesInFloat32,
          [](const RowNorm&, const Rows& block, RowStatistics*) { return block; },
          [](const Backend& backend, const RowNorm&, Rows rows, auto... arrays) {
            backend.rows.gradient_sums(rows, arrays...);
          }};
}

}  // namespace

void ForwardByRows(const Backend& backend, Team& team, const RowNorm& norm, const RowLayout& layout, float epsilon,
                   Pointer y) {
  Forward(backend, norm, layout, epsilon, y).Run(team);
}

void BackwardByRows(const Backend& backend, Team& team, const RowNorm& norm, const RowLayout& layout,
                    const RowNormGradients& gradients) {
  Backward(backend, norm, layout, gradients, team.size()).Run(team);
}

constinit const RowMethod kByRows = {
    [](const Backend& backend, Team& team, const RowNorm& norm, float epsilon, Pointer y) {
      ForwardByRows(backend, team, norm, PlainLayout(norm), epsilon, y);
    },
    [](const Backend& backend, Team& team, const RowNorm& norm, const RowNormGradients& gradients) {
      BackwardByRows(backend, team, norm, PlainLayout(norm), gradients);
    }};

}  // namespace jax_xsmm
