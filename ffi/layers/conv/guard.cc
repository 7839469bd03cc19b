#include "layers/conv/guard.h"

#include <algorithm>
#include <cmath>

namespace jax_xsmm {
namespace {

// Between these, no product of two transformed operands overflows or is flushed to zero.
constexpr float kLeastPixel = 0x1p-44f, kLeastWeight = 0x1p-60f, kMostMagnitude = 0x1p50f;

// An output may lose 1e-4 of the sum of its |weights| times its window's largest value. The loss grows with the range
// of the windows in a tile, with the length of a run, and with the share of the weights that one tap holds. Within
// these limits, operands that are built so that every term rounds the same way lose up to about 7e-5.
constexpr float kWidestRange = 4, kLongestRun = 64, kMostRunTimesShare = 14;

bool IsSafe(TileRange range) {
  if (range.most == 0) return true;
  return range.most <= kWidestRange * range.least && range.least >= kLeastPixel && range.most <= kMostMagnitude;
}

bool HasFraction(const float* weights, Index count, Index stride) {
  for (Index i = 0; i < count; ++i) {
    const float magnitude = std::abs(weights[i * stride]);
    if (magnitude >= kLeastWeight && magnitude != std::trunc(magnitude)) return true;
  }
  return false;
}

}  // namespace

SortedTiles SortTiles(const Backend& backend, Team& team, const Sweep& sweep) {
  const Tiles tiles(sweep.geometry);
  const Index height = tiles.height.output, width = tiles.width.output;
  const Index down = CeilDiv(height, Region::kMostRows), across = CeilDiv(width, Region::kMostColumns);
  const Scratch buffer(tiles.count * sizeof(TileRange), Type::kU8);
  TileRange* const ranges = buffer.as<TileRange>();
  team.For(sweep.geometry.batch * down * across, [&](Index task) {
    const Index row = task / across % down * Region::kMostRows, column = task % across * Region::kMostColumns;
    const Rectangle outputs{task / across / down, row, column, std::min(Region::kMostRows, height - row),
                            std::min(Region::kMostColumns, width - column)};
    backend.guard.measure_tiles({tiles.Inputs(outputs, sweep.x, sweep.inputs), outputs.rows, outputs.columns},
                                ranges + tiles.IndexOf(outputs), tiles.across);
  });
  SortedTiles sorted;
  for (Index tile = 0; tile < tiles.count; ++tile) {
    (IsSafe(ranges[tile]) ? sorted.transformed : sorted.direct).push_back(tile);
  }
  return sorted;
}

bool HasExactTap(const Sweep& sweep) {
  for (Index place = 0; place < 9; ++place) {
    const float* const tap = sweep.KernelAt(place, 0).data.as<float>();
    for (Index input = 0; input < sweep.inputs; ++input) {
      if (!HasFraction(tap + input * sweep.input_stride, sweep.outputs, sweep.output_stride)) return true;
    }
    for (Index output = 0; output < sweep.outputs; ++output) {
      if (!HasFraction(tap + output * sweep.output_stride, sweep.inputs, sweep.input_stride)) return true;
    }
  }
  return false;
}

Index SafeRun(Index inputs, const float (&sums)[9][kPanel]) {
  float run = kLongestRun;
  for (Index column = 0; column < kPanel; ++column) {
    float total = 0, largest = 0;
    for (const auto& tap : sums) total += tap[column], largest = std::max(largest, tap[column]);
    if (!(total <= kMostMagnitude)) return 0;
    if (largest > 0) run = std::min(run, kMostRunTimesShare * total / largest);
  }
  return inputs <= run * run ? run : 0;
}

bool HasWholeGradient(const Backend& backend, const Sweep& sweep, Pointer dz) {
  return backend.guard.has_whole_column({dz, sweep.outputs}, sweep.geometry.outputs(), sweep.outputs) &&
         backend.guard.has_whole_column({sweep.x, sweep.inputs}, sweep.geometry.inputs(), sweep.inputs);
}

}  // namespace jax_xsmm
