#include "gemm/gemm.h"

#include "base/scratch.h"
#include "gemm/blocking.h"
#include "gemm/loop_nest.h"

namespace jax_xsmm {
namespace {

// Few columns leave vectors half empty, and a left operand that runs along its rows must be packed. The transposed
// product has neither fault, which pays for turning its result around if the sums are long.
bool PrefersTranspose(const Gemm& gemm) {
  const bool plain = gemm.compute != Type::kS32 && !gemm.b.in_panels && !gemm.b.compressed && !gemm.gaps;
  return plain && gemm.a.depth_stride != 1 && gemm.columns <= kStreamingRows && gemm.rows > gemm.columns &&
         gemm.depth >= 8 * gemm.columns && gemm.start != Start::kResume;
}

void MultiplyTransposed(const Backend& backend, Team& team, const Gemm& gemm) {
  const Index rows = gemm.rows, columns = gemm.columns;
  const Scratch transposed(columns * rows), upright(rows * columns);
  RunLoopNest(backend, team,
              {columns, rows, gemm.depth, gemm.batch, gemm.compute, gemm.b, gemm.a, {transposed.pointer(), rows}});
  for (Index row = 0; row < rows; ++row) {
    const float* const earlier = gemm.start == Start::kAdd ? gemm.out.Row(row).as<float>() : nullptr;
    for (Index column = 0; column < columns; ++column) {
      upright.as()[row * columns + column] = transposed.as()[column * rows + row] + (earlier ? earlier[column] : 0);
    }
  }
  SumBlock block{{upright.pointer(), columns}, 0, 0, rows, columns};
  if (gemm.epilogue) gemm.epilogue(block);
  const Index runs = gemm.out.stride == columns ? 1 : rows;  // An output without gaps is one long row.
  backend.convert(block.sums, gemm.out, runs, rows * columns / runs);
}

}  // namespace

void Multiply(const Backend& backend, Team& team, const Gemm& gemm) {
  if (gemm.rows == 0 || gemm.columns == 0) return;
  (PrefersTranspose(gemm) ? MultiplyTransposed : RunLoopNest)(backend, team, gemm);
}

}  // namespace jax_xsmm
