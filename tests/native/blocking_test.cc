#include "gemm/blocking.h"

#include <algorithm>
#include <numeric>

#include "gemm/gradient_sums.h"
#include "harness.h"

namespace jax_xsmm {
namespace {

// The pieces reach the end, and the last is not empty.
bool Tiles(Index size, Index pieces, Index piece) { return (pieces - 1) * piece < size && size <= pieces * piece; }

Plan CheckedPlan(const ProductShape& shape, TileSize tile, int threads, Index l2_bytes) {
  const Plan plan = PlanProduct(shape, tile, threads, l2_bytes);
  Expect(Tiles(shape.rows, plan.row_tasks, plan.task_rows), "the tasks do not cover the rows exactly");
  Expect(Tiles(shape.columns, plan.column_tasks, plan.task_columns), "the tasks do not cover the columns exactly");
  Expect(std::min({plan.block_rows, plan.block_columns, plan.block_depth, plan.block_batch}) > 0, "a block is empty");
  Expect(plan.task_columns % kPanel == 0 && plan.block_columns % kPanel == 0, "a panel is cut across");
  Expect(plan.block_rows == plan.task_rows || plan.block_rows % tile.rows == 0, "a block cuts across a tile's rows");
  Expect(plan.block_columns == plan.task_columns || plan.block_columns % tile.columns == 0,
         "a block cuts across a tile's columns");
  Expect(plan.block_depth >= shape.depth || (plan.block_depth % kPanel == 0 && plan.block_batch == 1),
         "a block in depth starts within a word or a panel");
  return plan;
}

// Threads take equal counts of consecutive tasks. The busiest one sets the time.
// One may stay idle, since 1000 columns are 63 panels.
void CheckBalance(const ProductShape& shape, TileSize tile, int threads, Index l2_bytes) {
  const Plan plan = CheckedPlan(shape, tile, threads, l2_bytes);
  const Index tasks = plan.row_tasks * plan.column_tasks;
  std::vector<Index> outputs(threads);
  for (Index task = 0; task < tasks; ++task) {
    const Index row = task % plan.row_tasks * plan.task_rows, column = task / plan.row_tasks * plan.task_columns;
    outputs[task * threads / tasks] +=
        std::min(plan.task_rows, shape.rows - row) * std::min(plan.task_columns, shape.columns - column);
  }
  const double mean = double(shape.rows) * shape.columns / threads;
  const auto [least, most] = std::minmax_element(outputs.begin(), outputs.end());
  Expect(std::reduce(outputs.begin(), outputs.end()) == shape.rows * shape.columns, "the tasks miss some outputs");
  if (tasks >= threads - 1 && *most <= 1.05 * mean) return;
  Fail(std::to_string(shape.rows) + " x " + std::to_string(shape.columns) + " outputs are shared out as " +
       std::to_string(*least) + " to " + std::to_string(*most) + " a thread");
}

}  // namespace

void TestBlocking(const Scope&) {
  for (const auto& [rows, inputs, outputs] : {std::array<Index, 3>{1344, 1024, 1024}, {128, 2048, 1000}}) {
    for (const Index l2_bytes : {512 << 10, 1 << 20, 2 << 20}) {
      for (const RightSide right : {RightSide::kPacked, RightSide::kPanels}) {
        for (const auto& [bytes, tile] :
             {std::pair<Index, TileSize>{4, {6, 64}}, {2, {6, 64}}, {4, {6, 16}}, {2, {32, 32}}}) {
          CheckBalance({rows, outputs, inputs, 1, right, false, bytes}, tile, 64, l2_bytes);  // y
          CheckBalance({rows, inputs, outputs, 1, right, true, bytes}, tile, 64, l2_bytes);   // dx
          CheckBalance({inputs, outputs, rows, 1, right, false, bytes}, tile, 64, l2_bytes);  // dkernel
        }
      }
    }
  }
  // Many threads share the packing of b and keep whole tiles. Two that need not, pack their own.
  const ProductShape small{256, 512, 512, 1, RightSide::kPacked, false, 4, 0, /*may_share_right=*/true};
  const Plan crowded = CheckedPlan(small, {6, 64}, 64, 1 << 20);
  Expect(crowded.shares_right && crowded.task_columns % 64 == 0, "64 threads get narrow tiles");
  Expect(!CheckedPlan(small, {6, 64}, 2, 1 << 20).shares_right, "two threads wait for each other's packing");
  for (Index threads = 1; threads <= 128; ++threads) {
    for (const Index weights : {0, 9, 1 << 12, 20000, 1 << 16, 1 << 24}) {
      const Index parts = PartsWithSums(threads, weights);
      Expect(parts > 0 && parts * weights <= std::max<Index>(4 * weights, 1 << 18),
             "partial sums take too much memory");
      Expect(threads / parts * parts >= 0.85 * threads, "the parts leave threads idle");
    }
  }
  Random random(0);
  for (int i = 0; i < 20000; ++i) {
    const auto size = [&] { return 1 + random.Below(random.Pick({20, 300, 5000, 3000000})); };
    const ProductShape shape{size(),
                             size(),
                             size() - 1,
                             random.Pick({0, 1, 1, 7, 500}),
                             RightSide(random.Below(4)),
                             random.Coin(),
                             random.Pick({1, 2, 4})};
    const int threads = random.Pick({1, 2, 3, 7, 64, 192});
    const TileSize tile{random.Pick({4, 6, 7, 32}), random.Pick({8, 12, 16, 48, 64})};
    CheckedPlan(shape, tile, threads, random.Pick({256 << 10, 1280 << 10, 4 << 20}));
  }
}

}  // namespace jax_xsmm
