#include "layers/pool/pool.h"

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

}  // namespace

void SumPool(const Backend& backend, Team& team, const Pooling& pool, float factor) {
  Run(team, pool, [&](Window& window, Index) { window.factor = factor, backend.windows.sum(window); });
}

void MaxPool(const Backend& backend, Team& team, const Pooling& pool, Pointer places) {
  Run(team, pool, [&](Window& window, Index offset) { window.places = places + offset, backend.windows.max(window); });
}

void MaxPoolGradient(const Backend& backend, Team& team, const Pooling& pool, Pointer places) {
  Run(team, pool, [&](Window& window, Index) { window.places = places, backend.windows.route(window); });
}

}  // namespace jax_xsmm
