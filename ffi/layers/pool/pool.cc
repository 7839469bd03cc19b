#include "layers/pool/pool.h"

#include <algorithm>

#include "base/scratch.h"
#include "layers/windows/slide.h"

namespace jax_xsmm {
namespace {

// Calls kernel(window, offset of its first output).
void Run(Team& team, const Pooling& pool, FunctionRef<void(Window&, Index)> kernel) {
  if (pool.channels == 0) return;
  const Slide slide(pool.geometry, pool.channels, pool.from, pool.to, team.size());
  team.For(slide.pieces(), [&](Index piece) {
    slide.Run(piece, [&](Window& window, Index output) { kernel(window, output * pool.channels); });
  });
}

bool IsGlobal(const Geometry& geometry) {
  return std::ranges::all_of(geometry.axes, [](const Axis& axis) {
    return axis.output == 1 && axis.window == axis.input && axis.padding == 0 && axis.dilation == 1 &&
           axis.input_dilation == 1;
  });
}

// Each image is read in the order of memory, a few pixels at a time, and threads share its channels only if they must.
void SumImages(const Backend& backend, Team& team, const Pooling& pool, float factor) {
  constexpr Index kSummedApart = 256;  // Pixels, to limit rounding.
  const Index batch = pool.geometry.batch, pixels = pool.geometry.places(), channels = pool.channels;
  const Index width = RoundUp(CeilDiv(channels, CeilDiv(team.size(), batch)), kPanel),
              pieces = CeilDiv(channels, width);
  team.For(batch * pieces, [&](Index task) {
    const Index image = task / pieces, channel = task % pieces * width, count = std::min(width, channels - channel);
    const Scratch total(count), part(count);
    std::fill_n(total.as(), count, 0);
    for (Index first = 0; first < pixels; first += kSummedApart) {
      const Matrix from{pool.from + (image * pixels + first) * channels + channel, channels};
      backend.windows.sum_rows(from, part.as(), std::min(kSummedApart, pixels - first), count);
      backend.combine(BinaryOp::kAdd, {total.pointer()}, factor, {part.pointer()}, 1, 1, count);
    }
    backend.convert({total.pointer()}, {pool.to + image * channels + channel}, 1, count);
  });
}

}  // namespace

void SumPool(const Backend& backend, Team& team, const Pooling& pool, float factor) {
  if (IsGlobal(pool.geometry) && pool.geometry.batch && pool.channels) return SumImages(backend, team, pool, factor);
  Run(team, pool, [&](Window& window, Index) { window.factor = factor, backend.windows.sum(window); });
}

void MaxPool(const Backend& backend, Team& team, const Pooling& pool, Pointer places) {
  Run(team, pool, [&](Window& window, Index offset) { window.places = places + offset, backend.windows.max(window); });
}

void MaxPoolGradient(const Backend& backend, Team& team, const Pooling& pool, Pointer places) {
  Run(team, pool, [&](Window& window, Index) { window.places = places, backend.windows.route(window); });
}

}  // namespace jax_xsmm
