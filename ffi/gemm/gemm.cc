#include "gemm/gemm.h"

#include <algorithm>

#include "base/scratch.h"
#include "gemm/blocking.h"
#include "gemm/engine.h"
#include "gemm/epilogue.h"
#include "gemm/loop_nest.h"

namespace jax_xsmm {
namespace {

// Few columns leave vectors half empty, which the transposed product does not. Turning its result around pays if the
// sums are long and the left operand would have had to be packed, or if they are short and the columns very few.
bool PrefersTranspose(const Gemm& gemm) {
  if (gemm.compute == Type::kS32 || gemm.b.in_panels || gemm.b.compressed) return false;
  if (gemm.start == Start::kResume || gemm.rows <= std::max(gemm.columns, kNarrow)) return false;
  if (gemm.a.depth_stride != 1)
    return gemm.columns <= kStreamingRows && gemm.depth >= kLeastTurnedDepthPerColumn * gemm.columns;
  return gemm.columns <= kNarrow && gemm.depth < kLeastInnerDepth && gemm.rows >= kLeastTurnedRows;
}

void MultiplyTransposed(const Backend& backend, Team& team, const Gemm& gemm, Index first, Index rows) {
  const Index columns = gemm.columns, stride = PaddedStride(rows);
  const Matrix out = gemm.out.From(first, 0);
  const bool in_place = out.origin.type == Type::kF32 && out.stride == columns && gemm.start == Start::kZero;
  const Scratch buffer(!in_place * rows * columns), transposed((columns > 1) * columns * stride);
  SumBlock block{{in_place ? out.origin : buffer.pointer(), columns}, first, 0, rows, columns};
  float* const sums = block.sums.origin.as<float>();
  RunLoopNest(backend, team,
              {columns,
               rows,
               gemm.depth,
               gemm.batch,
               gemm.compute,
               gemm.b,
               gemm.a.From(first, 0),
               {columns > 1 ? transposed.pointer() : block.sums.origin, stride}});
  if (columns > kNarrow) {
    for (Index column = 0; column < columns; ++column) {
      for (Index row = 0; row < rows; ++row) sums[row * columns + column] = transposed.as()[column * stride + row];
    }
  } else if (columns > 1) {
    backend.interleave(transposed.as(), stride, sums, columns, rows);
  }
  const Index runs = out.stride == columns ? 1 : rows, run = rows * columns / runs;  // Without gaps it is one long row.
  if (gemm.start == Start::kAdd) backend.combine(BinaryOp::kAdd, block.sums, 1, out, 1, runs, run);
  if (gemm.steps) ApplyEpilogue(backend, *gemm.steps, block);
  if (gemm.epilogue) gemm.epilogue(block);
  if (!in_place) backend.convert(block.sums, out, runs, run);
}

}  // namespace

void Multiply(const Backend& backend, Team& team, const Gemm& gemm) {
  if (gemm.rows == 0 || gemm.columns == 0) return;
  if (!PrefersTranspose(gemm)) return RunLoopNest(backend, team, gemm);
  // Short sums are turned around in pieces that stay in cache.
  const Index piece = gemm.a.depth_stride == 1 ? EvenPiece(gemm.rows, kTurnedPiece / gemm.columns, kPanel) : gemm.rows;
  team.Split(CeilDiv(gemm.rows, piece), [&](Index index, Team& share) {
    MultiplyTransposed(backend, share, gemm, index * piece, std::min(piece, gemm.rows - index * piece));
  });
}

}  // namespace jax_xsmm
