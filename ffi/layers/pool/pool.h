// Pooling. A gradient is gathered, like the forward pass, through the adjoint geometry: nothing is zeroed or scattered.
#pragma once

#include "base/team.h"
#include "kernels/backend.h"
#include "layers/windows/geometry.h"

namespace jax_xsmm {

struct Pooling {
  Geometry geometry;
  Index channels;
  Pointer from, to;
};

void SumPool(const Backend& backend, Team& team, const Pooling& pool, float factor);
// `places`, if present, receives the place in its window of each maximum.
void MaxPool(const Backend& backend, Team& team, const Pooling& pool, Pointer places);
// The geometry is the adjoint one, from the maxima's gradients to the inputs'.
void MaxPoolGradient(const Backend& backend, Team& team, const Pooling& pool, Pointer places);

}  // namespace jax_xsmm
