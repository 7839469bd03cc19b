// How a product is cut into tasks for threads and blocks for caches: a pure function of its shape, its kernel's
// tile and the machine.
#pragma once

#include "gemm/tuning.h"
#include "kernels/product.h"

namespace jax_xsmm {

// Beyond this depth, blocks are summed apart to limit rounding.
constexpr Index kLongSum = 4096;

// Shorter rows of sums lie without gaps, so that element-wise work can take several as one.
constexpr Index kShortRow = 2 * kPanel;

// Where the product's kernel finds a block of the right operand.
enum class RightSide {
  kPacked,    // In a buffer that the task packs it into.
  kInPlace,   // In the caller's matrix.
  kPanels,    // In panels that were packed beforehand.
  kExpanded,  // In a buffer that the task expands a compressed kernel into.
};

struct ProductShape {
  Index rows, columns, depth, batch;
  RightSide right;
  bool right_runs_along_depth;
  Index right_element_bytes;  // As the kernel reads them.
  Index run = 0;              // If given, the depth of a block.
  bool may_share_right = false;
};

struct Plan {
  Index row_tasks, column_tasks, task_rows, task_columns;
  Index block_rows, block_columns, block_depth, block_batch;
  bool streams;       // So few rows that they wait for the right operand, and read it in the order it lies in.
  bool shares_right;  // So many tasks would pack the same columns that it is packed once, beforehand.
};

Plan PlanProduct(const ProductShape& shape, TileSize tile, int threads, Index l2_bytes);

// What a product costs, in multiply-adds, counting the reading of its operands.
constexpr double ProductWork(double rows, double columns, double depth, bool weights_in_cache = false) {
  return (rows + (weights_in_cache ? kCachedRightReadCost : kRightReadCost)) * (columns + kPanel) * (depth + kSumCost);
}

// A row length that is an odd number of cache lines: such rows do not compete for cache sets.
constexpr Index PaddedStride(Index elements, Type type = Type::kF32) {
  const Index line = kLineBytes / SizeOf(type);
  return RoundUp(elements, line) | line;
}

// The size of each of the fewest equal pieces of at most about `limit`.
constexpr Index EvenPiece(Index size, Index limit, Index multiple = 1) {
  return size <= limit ? size : RoundUp(CeilDiv(size, CeilDiv(size, limit)), multiple);
}

}  // namespace jax_xsmm
