// The forward pass of float32 layers on images of two axes, each of which reads the one before. They take a few rows
// at a time, so that what lies between them stays in cache.
#pragma once

#include <span>

#include "layers/conv/conv.h"

namespace jax_xsmm {

struct Chain {
  // None has a dilated input, or saves anything. Only the first has an x, and only the last a residual.
  std::span<const Conv> layers;
  // Whether x, and y, are [batch, channels, height, width]. Such a y has no residual.
  bool x_in_planes = false, y_in_planes = false;
};

void ChainForward(const Backend& backend, Team& team, const Chain& chain, Pointer y);

// From [batch, rows, columns] to [batch, columns, rows], in float32.
void TransposeImages(const Backend& backend, Team& team, Pointer from, Pointer to, Index batch, Index rows,
                     Index columns);

}  // namespace jax_xsmm
