#include "layers/blocking.h"

#include <algorithm>
#include <limits>

#include "kernels/backend.h"

namespace jax_xsmm {
namespace {

constexpr Index kWidestTile = 64;
constexpr double kWorkPerTask = 1e5;  // Multiply-adds that outweigh handing a task to a thread that is waiting for it.

// With this few rows the product is bound by memory, so the right operand is read in the order that it lies in.
bool Streams(const ProductShape& shape) {
  return shape.rows <= 12 && shape.right != RightSide::kPanels && !shape.right_runs_along_depth;
}

// One task for each thread, shaped so that as little as possible is packed or read twice. The depth is never split
// between threads, so the sums do not depend on their number.
void ChooseTasks(const ProductShape& shape, int threads, Plan& plan) {
  const double work = (shape.rows + 16.0) * shape.columns * (shape.depth * shape.batch + 8.0);
  threads = std::clamp<double>(work / kWorkPerTask, 1, threads);
  // What fetching an element costs, in multiply-adds.
  const double left_cost = shape.packs_left ? 40 : 12, right_cost = shape.right == RightSide::kPacked ? 40 : 16;
  double least = std::numeric_limits<double>::infinity();
  for (Index row_tasks = 1; row_tasks <= threads; ++row_tasks) {
    const Index rows = CeilDiv(shape.rows, row_tasks);
    const Index columns = RoundUp(CeilDiv(shape.columns, threads / row_tasks), kPanel);
    const double cost = double(rows) * columns + left_cost * rows + right_cost * columns;
    if (cost < least) least = cost, plan.task_rows = rows, plan.task_columns = columns;
  }
  // Smaller tasks bound the buffers for the packed left operand and for sums that await conversion.
  plan.task_rows = EvenPiece(plan.task_rows, 1024);
  plan.task_columns = EvenPiece(plan.task_columns, (1 << 20) / plan.task_rows, kPanel);
  // A compressed kernel lies panel by panel.
  if (Streams(shape) && shape.right == RightSide::kExpanded) plan.task_columns = kWidestTile;
  plan.row_tasks = CeilDiv(shape.rows, plan.task_rows);
  plan.column_tasks = CeilDiv(shape.columns, plan.task_columns);
}

// A block of the right operand fills about half of L2 and meets every row of the task. It is as deep as it can be while
// two tiles wide, since each block in depth costs another pass over the sums.
void ChooseBlocks(const ProductShape& shape, Index l2_bytes, Plan& plan) {
  const Index depth = std::max<Index>(shape.depth, 1);
  Index elements = l2_bytes * 7 / 16 / shape.right_element_bytes;
  Index deepest = std::min<Index>(elements / (2 * kWidestTile), 1024);
  plan.block_depth = EvenPiece(depth, deepest, 64);
  if (Streams(shape)) {
    if (shape.right != RightSide::kInPlace) elements = (24 << 10) / shape.right_element_bytes;  // Stays in L1.
    deepest = std::max<Index>(elements / plan.task_columns / 16 * 16, 16);
    if (shape.right == RightSide::kInPlace && plan.task_columns > 2 * kWidestTile) deepest = 16;
    plan.block_depth = std::min(depth, deepest);
  }
  plan.block_batch = std::clamp<Index>(deepest / depth, 1, std::max<Index>(shape.batch, 1));
  const Index widest = std::max(elements / (plan.block_depth * plan.block_batch) / kWidestTile, Index{1}) * kWidestTile;
  plan.block_columns = EvenPiece(plan.task_columns, std::min<Index>(widest, 1024), kWidestTile);
  // The epilogue finds this many rows of sums in cache. A multiple of every tile's height.
  plan.block_rows = std::min<Index>(plan.task_rows, 96);
}

}  // namespace

Plan PlanProduct(const ProductShape& shape, int threads, Index l2_bytes) {
  Plan plan{};
  ChooseTasks(shape, threads, plan);
  ChooseBlocks(shape, l2_bytes, plan);
  return plan;
}

}  // namespace jax_xsmm
