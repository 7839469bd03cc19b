#include "layers/dense/dense.h"

#include <algorithm>

#include "gemm/blocking.h"
#include "gemm/epilogue.h"
#include "gemm/gradient_sums.h"
#include "gemm/weights.h"

namespace jax_xsmm {

void DenseForward(const Backend& backend, Team& team, const Dense& dense, Pointer y) {
  const Weights weights(backend, team, dense.kernel, {dense.inputs, dense.outputs});
  Multiply(backend, team,
           {.rows = dense.rows,
            .columns = dense.outputs,
            .depth = dense.inputs,
            .compute = dense.compute,
            .a = Operand::ByRows({dense.x, dense.inputs}),
            .b = weights.From(0, 0),
            .out = {y, dense.outputs},
            .steps = &dense.epilogue});
}

namespace {

constexpr Index kLeastPartRows = 64;                         // That pay for a weight gradient of their own.
constexpr Index kLargeChunk = 4 << 20;                       // Elements of dz that large weights take at once,
constexpr Index kLeastLargeRows = 1024;                      // in at least this many rows.
constexpr Index kLeastSmallRows = 64, kMostSmallRows = 512;  // Of a chunk that stays in cache.
constexpr Index kLeastChunk = 16384;                         // Elements of x and dz that pay for planning the products.

// The backward pass, over chunks of rows: dz, the gradient of the sums, is made once for each, and feeds all three
// gradients.
//
// Weights that fit a core's cache give too little work to share, so each thread then takes rows of its own, in chunks
// that stay in that cache, and sums its own weight gradient. Larger weights are shared out by the products themselves.
class Backward {
 public:
  Backward(const Backend& backend, Team& team, const Dense& dense, const DenseGradients& gradients)
      : backend_(backend),
        dense_(dense),
        gradients_(gradients),
        small_(dense.inputs * dense.outputs * kWordBytes <= L2Bytes() / 3),
        parts_(small_ ? PartsWithSums(std::clamp<Index>(dense.rows / kLeastPartRows, 1, team.size()),
                                      gradients.dkernel ? dense.inputs * dense.outputs : 0)
                      : 1),
        part_rows_(CeilDiv(dense.rows, parts_)),
        chunk_rows_(EvenPiece(part_rows_, ChunkLimit() * (small_ ? team.size() / parts_ : 1))),
        transposed_(backend, team, dense.kernel.Transposed(), {dense.outputs, dense.inputs}, TransposedFormat()),
        dkernel_(gradients.dkernel, gradients.transposes_dkernel ? dense.outputs : dense.inputs,
                 gradients.transposes_dkernel ? dense.inputs : dense.outputs, parts_, chunk_rows_ == dense.rows),
        epilogue_(gradients.epilogue, dense.outputs, parts_) {}

  void Run(Team& team) const {
    team.Split(parts_, [&](Index part, Team& share) { RunPart(part, share); });
    dkernel_.Finish(backend_, team);
    epilogue_.Finish();
  }

 private:
  Index ChunkLimit() const {
    if (!small_) return std::max<Index>(kLargeChunk / (dense_.outputs + 1), kLeastLargeRows);
    const Index narrow = kLeastChunk / (dense_.inputs + dense_.outputs + 1);
    return std::max(
        std::clamp<Index>(L2Bytes() / 4 / kWordBytes / (dense_.outputs + 1), kLeastSmallRows, kMostSmallRows), narrow);
  }

  std::optional<Format> TransposedFormat() const {
    if (!gradients_.dx || chunk_rows_ == dense_.rows || dense_.inputs <= kNarrow) return {};
    return Weights::FormatFor(backend_, dense_.compute, chunk_rows_);
  }

  void RunPart(Index part, Team& team) const {
    const Index inputs = dense_.inputs, outputs = dense_.outputs;
    const Index first = std::min(dense_.rows, part * part_rows_), end = std::min(dense_.rows, first + part_rows_);
    const bool makes_dz = dense_.epilogue.ChangesGradient() && (gradients_.dx || dkernel_);
    const Index dz_stride = outputs < kShortRow ? outputs : PaddedStride(outputs, dense_.compute);
    const Scratch dz_buffer(makes_dz * chunk_rows_ * dz_stride, dense_.compute);
    Index row = first;
    do {  // Even with no rows, which leaves zeros in dkernel.
      const Index rows = std::min(chunk_rows_, end - row);
      const EpilogueGradients own = epilogue_.Part(part, row, gradients_.dy, {dz_buffer.pointer(), dz_stride});
      BackThroughEpilogue(backend_, team, dense_.epilogue.From(row, 0), own, rows, outputs);
      const Matrix dz = makes_dz ? own.dsums : own.dy;
      if (gradients_.dx) {
        Multiply(backend_, team,
                 {.rows = rows,
                  .columns = inputs,
                  .depth = outputs,
                  .compute = dense_.compute,
                  .a = Operand::ByRows(dz),
                  .b = transposed_.From(0, 0),
                  .out = {gradients_.dx + row * inputs, inputs},
                  .start = gradients_.adds_to_dx ? Start::kAdd : Start::kZero});
      }
      if (dkernel_) {
        Gemm gemm{.rows = inputs,
                  .columns = outputs,
                  .depth = rows,
                  .compute = dense_.compute,
                  .a = Operand::ByColumns({dense_.x + row * inputs, inputs}),
                  .b = Operand::ByColumns(dz),
                  .out = dkernel_.Part(part),
                  .start = row == first ? Start::kZero : Start::kAdd};
        if (gradients_.transposes_dkernel) std::swap(gemm.rows, gemm.columns), std::swap(gemm.a, gemm.b);
        Multiply(backend_, team, gemm);
      }
      row += rows;
    } while (row < end);
  }

  const Backend& backend_;
  const Dense& dense_;
  const DenseGradients& gradients_;
  const bool small_;
  const Index parts_, part_rows_, chunk_rows_;
  const Weights transposed_;
  const GradientSum dkernel_;
  const EpilogueSums epilogue_;
};

}  // namespace

void DenseBackward(const Backend& backend, Team& team, const Dense& dense, const DenseGradients& gradients) {
  Backward(backend, team, dense, gradients).Run(team);
}

}  // namespace jax_xsmm
