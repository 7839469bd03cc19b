#include "gemm/gemm.h"

#include <algorithm>

#include "base/scratch.h"
#include "gemm/blocking.h"
#include "gemm/engine.h"
#include "gemm/epilogue.h"
#include "gemm/loop_nest.h"
#include "gemm/weights.h"

namespace jax_xsmm {
namespace {

// Few columns leave vectors half empty, which the transposed product does not. Turning its result around pays if the
// sums are long and the left operand would have had to be packed, or if they are short and the columns very few.
bool TurnsFewColumns(const Gemm& gemm) {
  if (gemm.start == Start::kResume || gemm.rows <= std::max(gemm.columns, kNarrow)) return false;
  if (gemm.a.depth_stride != 1)
    return gemm.columns <= kStreamingRows && gemm.depth >= kLeastTurnedDepthPerColumn * gemm.columns;
  return gemm.columns <= kNarrow && gemm.depth < kLeastInnerDepth && gemm.rows >= kLeastTurnedRows;
}

// Few rows do not pay for transposing a large right operand into panels. As a left operand it is read where it lies.
bool TurnsFewRows(const Backend& backend, const Gemm& gemm) {
  const bool readable = gemm.b.data.type == gemm.compute && gemm.b.depth_stride == 1 &&
                        (gemm.compute == Type::kF32 || (backend.Find(DotKind::kBf16) && gemm.depth % 2 == 0));
  const Index lanes = RoundUp(gemm.rows, kPanel);
  return readable && gemm.batch == 1 && lanes <= kMostTurnedLanes && lanes - gemm.rows <= kMostIdleLanes &&
         std::min(gemm.depth, gemm.columns) >= kLeastTurnedSidePerLane * lanes;
}

// One block of the result, by way of its transpose.
void MultiplyTurned(const Backend& backend, Team& team, const Gemm& gemm, Index row, Index column, Index rows,
                    Index columns) {
  const Matrix out = gemm.out.From(row, column);
  const bool gapless = out.stride == columns, is_vector = gemm.columns == 1;
  const bool in_place = out.origin.type == Type::kF32 && gemm.start != Start::kAdd && (gapless || !is_vector);
  const Scratch buffer(!in_place * rows * columns), turned_buffer(!is_vector * columns * PaddedStride(rows));
  SumBlock block{in_place ? out : Matrix{buffer.pointer(), columns}, row, column, rows, columns};
  const Matrix turned{is_vector ? block.sums.origin : turned_buffer.pointer(), PaddedStride(rows)};
  // Turning is too quick to hide the wait for the result's lines.
  if (gapless && in_place) Fetch(out.origin.data, rows * columns * kWordBytes);
  const bool resumes = gemm.start == Start::kResume;
  if (resumes) backend.transpose(out, turned, rows, columns);
  RunLoopNest(backend, team,
              {.rows = columns,
               .columns = rows,
               .depth = gemm.depth,
               .batch = gemm.batch,
               .compute = gemm.compute,
               .a = gemm.b.From(column, 0),
               .b = gemm.a.From(row, 0),
               .out = turned,
               .start = resumes ? Start::kResume : Start::kZero,
               .run = gemm.run});
  if (!is_vector) backend.transpose(turned, block.sums, columns, rows);
  const Index runs = gapless ? 1 : rows, run = rows * columns / runs;  // Without gaps it is one long row.
  if (gemm.start == Start::kAdd) backend.combine(BinaryOp::kAdd, block.sums, 1, out, 1, runs, run);
  if (gemm.steps) ApplyEpilogue(backend, *gemm.steps, block);
  if (gemm.epilogue) gemm.epilogue(block);
  if (!in_place) backend.convert(block.sums, out, runs, run);
}

void MultiplyFewColumns(const Backend& backend, Team& team, const Gemm& gemm) {
  // Short sums are turned around in pieces that stay in cache.
  const Index piece = gemm.a.depth_stride == 1 ? EvenPiece(gemm.rows, kTurnedPiece / gemm.columns, kPanel) : gemm.rows;
  team.Split(CeilDiv(gemm.rows, piece), [&](Index index, Team& share) {
    MultiplyTurned(backend, share, gemm, index * piece, 0, std::min(piece, gemm.rows - index * piece), gemm.columns);
  });
}

void MultiplyFewRows(const Backend& backend, Team& team, Gemm gemm) {
  const Weights rows(backend, team, gemm.a, {gemm.depth, gemm.rows},
                     Weights::FormatFor(backend, gemm.compute, gemm.columns));
  gemm.a = rows.From(0, 0);
  const Index piece = std::min(kTurnedColumns, RoundUp(CeilDiv(gemm.columns, team.size()), kPanel));
  team.For(CeilDiv(gemm.columns, piece), [&](Index index) {
    Team alone;
    MultiplyTurned(backend, alone, gemm, 0, index * piece, gemm.rows, std::min(piece, gemm.columns - index * piece));
  });
}

}  // namespace

void Multiply(const Backend& backend, Team& team, const Gemm& gemm) {
  if (gemm.rows == 0 || gemm.columns == 0) return;
  const bool may_turn = gemm.compute != Type::kS32 && !gemm.b.in_panels && !gemm.b.compressed;
  if (may_turn && TurnsFewColumns(gemm)) return MultiplyFewColumns(backend, team, gemm);
  if (may_turn && TurnsFewRows(backend, gemm)) return MultiplyFewRows(backend, team, gemm);
  RunLoopNest(backend, team, gemm);
}

}  // namespace jax_xsmm
