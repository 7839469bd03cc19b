#include "gemm/blocking.h"

#include <algorithm>
#include <limits>
#include <numeric>

namespace jax_xsmm {
namespace {

constexpr Index kDepthStep = kPanel * kWordBytes;  // Whole vectors and tiles of words, even if the elements are bytes.

bool Streams(const ProductShape& shape, TileSize tile) {
  // Bytes are packed four rows at a time, which leaves a stream's sums too short for a second strip to pay.
  const Index most = shape.right_element_bytes == 1 ? std::min(tile.rows, kStreamingRows) : kStreamingRows;
  return shape.rows <= most && shape.right != RightSide::kPanels && !shape.right_runs_along_depth;
}

// Rectangles of the output, shaped so that little is packed or read twice. Where it costs little there are several for
// each thread, since cores seldom run at one speed. The depth is never split between threads.
void ChooseTasks(const ProductShape& shape, TileSize tile, int threads, Plan& plan) {
  const double work = ProductWork(shape.rows, shape.columns, shape.depth * shape.batch);
  const Index most_tasks = std::clamp<double>(work / kWorkPerTask, 1, kMostTasksPerThread * threads);
  threads = std::min<Index>(threads, most_tasks);
  double least = std::numeric_limits<double>::infinity();
  const auto consider = [&](Index row_tasks, Index column_tasks) {
    const Index rows = CeilDiv(shape.rows, row_tasks),
                narrowest = RoundUp(CeilDiv(shape.columns, column_tasks), kPanel);
    const bool shares = shape.may_share_right && row_tasks > kMostRepeatedPackings && rows < kRowsForPacking;
    const double right_cost = shares                              ? kRightReadCost + kRightPackCost / row_tasks
                              : shape.right == RightSide::kPacked ? kRightPackCost
                                                                  : kRightReadCost;
    for (const Index columns :
         {narrowest, std::min(RoundUp(narrowest, tile.columns), RoundUp(shape.columns, kPanel))}) {
      const Index rounds = CeilDiv(CeilDiv(shape.rows, rows) * CeilDiv(shape.columns, columns), threads);
      const double width = columns + (columns % tile.columns ? kNarrowTileColumns : 0);
      const double task =
          (rows + right_cost) * width + kLeftReadCost * rows * std::max(1.0, width / kLeastBlockColumns);
      const double cost = (rounds + kStraggling) * task;
      if (cost < least) least = cost, plan.task_rows = rows, plan.task_columns = columns, plan.shares_right = shares;
    }
  };
  plan.task_rows = shape.rows, plan.task_columns = RoundUp(shape.columns, kPanel);
  // A stream is cut no finer than it must be, to keep its rows long.
  for (Index tasks = threads; threads > 1 && tasks <= (plan.streams ? threads : most_tasks); tasks *= 2) {
    for (Index few = 1; few * few <= tasks; ++few) consider(few, tasks / few), consider(tasks / few, few);
  }
  plan.task_rows = EvenPiece(plan.task_rows, kMostTaskRows);
  plan.task_columns = EvenPiece(plan.task_columns, kMostTaskSums / plan.task_rows, tile.columns);
  if (plan.streams && shape.right == RightSide::kExpanded) plan.task_columns = kExpandedTaskColumns;
  plan.row_tasks = CeilDiv(shape.rows, plan.task_rows);
  plan.column_tasks = CeilDiv(shape.columns, plan.task_columns);
}

// A block of the right operand fills at most half of L2 and meets every row of the task. It is as deep as it can be
// while wide enough, since each block in depth costs another pass over the sums.
void ChooseBlocks(const ProductShape& shape, TileSize tile, Index l2_bytes, Plan& plan) {
  const Index depth = std::max<Index>(shape.depth, 1);
  Index elements = l2_bytes * kBlockShareOfL2 / shape.right_element_bytes;
  Index deepest = std::min(l2_bytes / 2 / kLeastBlockColumns, kDeepestBytes) / shape.right_element_bytes;
  plan.block_depth = shape.run ? shape.run : EvenPiece(depth, deepest, kDepthStep);
  elements = std::max(elements, plan.block_depth * kLeastBlockColumns);  // Only the deepest take a whole half.
  if (plan.streams) {
    if (shape.right != RightSide::kInPlace) elements = kStreamBytes / shape.right_element_bytes;
    deepest = std::max<Index>(elements / plan.task_columns / kPanel * kPanel, kPanel);
    if (shape.right == RightSide::kInPlace && plan.task_columns > kLeastBlockColumns) deepest = kStreamsInPlace;
    plan.block_depth = std::min(depth, deepest);
  }
  plan.block_batch = std::clamp<Index>(deepest / depth, 1, std::max<Index>(shape.batch, 1));
  const Index widest =
      std::max(elements / (plan.block_depth * plan.block_batch) / tile.columns, Index{1}) * tile.columns;
  plan.block_columns = EvenPiece(plan.task_columns, std::min(widest, kMostBlockColumns), tile.columns);
  // Rows that are short in both operands come in taller blocks, which pay for setting up their epilogue.
  const Index longer = std::max({shape.columns, depth * shape.batch, kPanel});
  const Index row = longer < kLeastUsualRow ? longer : kLeastBlockColumns;
  plan.block_rows = std::min(plan.task_rows, RoundUp(kEpilogueBytes / kWordBytes / row, tile.rows));
}

}  // namespace

Plan PlanProduct(const ProductShape& shape, TileSize tile, int threads, Index l2_bytes) {
  tile.columns = std::lcm(tile.columns, kPanel);  // Nothing may cut across a panel.
  Plan plan{};
  plan.streams = Streams(shape, tile);
  ChooseTasks(shape, tile, threads, plan);
  ChooseBlocks(shape, tile, l2_bytes, plan);
  return plan;
}

}  // namespace jax_xsmm
