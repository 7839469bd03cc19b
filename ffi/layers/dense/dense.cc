#include "layers/dense/dense.h"

#include <algorithm>

#include "gemm/blocking.h"
#include "gemm/epilogue.h"
#include "gemm/gradient_sums.h"
#include "gemm/weights.h"

namespace jax_xsmm {

void DenseForward(const Backend& backend, Team& team, const Dense& dense, const float* bias, Pointer y) {
  const Weights weights(backend, team, dense.kernel, {dense.inputs, dense.outputs});
  const EpilogueStep steps[] = {ActivationStep{dense.activation, bias, {dense.kept, dense.outputs}}};
  const auto epilogue = [&](SumBlock& block) { ApplyEpilogue(backend, steps, block); };
  Multiply(backend, team,
           {.rows = dense.rows,
            .columns = dense.outputs,
            .depth = dense.inputs,
            .compute = dense.compute,
            .a = Operand::ByRows({dense.x, dense.inputs}),
            .b = weights.From(0, 0),
            .out = {y, dense.outputs},
            .epilogue = epilogue});
}

namespace {

// The backward pass, over chunks of rows: dz = dy * derivative is made once for each, and feeds all three gradients.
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
        parts_(small_ ? PartsWithSums(std::clamp<Index>(dense.rows / 64, 1, team.size()),
                                      gradients.dkernel ? dense.inputs * dense.outputs : 0)
                      : 1),
        part_rows_(CeilDiv(dense.rows, parts_)),
        chunk_rows_(EvenPiece(part_rows_, ChunkLimit() * (small_ ? team.size() / parts_ : 1))),
        transposed_(backend, team, dense.kernel.Transposed(), {dense.outputs, dense.inputs}, TransposedFormat()),
        dkernel_(gradients.dkernel, gradients.transposes_dkernel ? dense.outputs : dense.inputs,
                 gradients.transposes_dkernel ? dense.inputs : dense.outputs, parts_, chunk_rows_ == dense.rows),
        dbias_(gradients.dbias, dense.outputs, parts_) {}

  void Run(Team& team) const {
    team.Split(parts_, [&](Index part, Team& share) { RunPart(part, share); });
    dkernel_.Finish(backend_, team);
    dbias_.Finish();
  }

 private:
  Index ChunkLimit() const {
    if (!small_) return std::max<Index>((4 << 20) / (dense_.outputs + 1), 1024);
    const Index narrow = 16384 / (dense_.inputs + dense_.outputs + 1);  // Enough to pay for planning the products.
    return std::max(std::clamp<Index>(L2Bytes() / 4 / kWordBytes / (dense_.outputs + 1), 64, 512), narrow);
  }

  std::optional<Format> TransposedFormat() const {
    if (!gradients_.dx || chunk_rows_ == dense_.rows || dense_.inputs <= kNarrow) return {};
    return Weights::FormatFor(backend_, dense_.compute, chunk_rows_);
  }

  void RunPart(Index part, Team& team) const {
    const Index inputs = dense_.inputs, outputs = dense_.outputs;
    const Index first = std::min(dense_.rows, part * part_rows_), end = std::min(dense_.rows, first + part_rows_);
    const bool makes_dz = dense_.activation != Activation::kNone && (gradients_.dx || dkernel_);
    const Index dz_stride = outputs < kShortRow ? outputs : PaddedStride(outputs);
    const Scratch dz_buffer(makes_dz * chunk_rows_ * dz_stride, dense_.compute);
    double* const dbias = dbias_.Part(part);
    Index row = first;
    do {  // Even with no rows, which leaves zeros in dkernel.
      const Index rows = std::min(chunk_rows_, end - row);
      const Matrix made{dz_buffer.pointer(), dz_stride}, dy = Matrix{gradients_.dy, outputs}.From(row, 0);
      const Matrix kept = Matrix{dense_.kept, outputs}.From(row, 0);
      if (makes_dz || dbias)
        BackThroughEpilogue(backend_, team, dense_.activation, dy, kept, made, dbias, rows, outputs);
      const Matrix dz = makes_dz ? made : dy;
      if (gradients_.dx) {
        Multiply(backend_, team,
                 {.rows = rows,
                  .columns = inputs,
                  .depth = outputs,
                  .compute = dense_.compute,
                  .a = Operand::ByRows(dz),
                  .b = transposed_.From(0, 0),
                  .out = {gradients_.dx + row * inputs, inputs}});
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
  const BiasSum dbias_;
};

}  // namespace

void DenseBackward(const Backend& backend, Team& team, const Dense& dense, const DenseGradients& gradients) {
  Backward(backend, team, dense, gradients).Run(team);
}

}  // namespace jax_xsmm
