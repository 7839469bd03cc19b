// Layer, RMS and group normalisation: y = activation(normalised * scale + bias + residual).
#pragma once

#include "base/team.h"
#include "kernels/backend.h"

namespace jax_xsmm {

// x is [examples, outer, channels, inner]. Each group of consecutive channels of an example is normalised as one row.
struct RowNorm {
  Index examples, outer, channels, inner, groups;
  bool centred;  // Whether the mean is taken away.
  Activation activation;
  Pointer x, residual;        // Of one type, as are y and the gradients of all three.
  const float *scale, *bias;  // [channels]. These two and the residual may be absent.
  RowStatistics* statistics;  // [examples, groups]. The forward pass writes them, if they are present.

  Index width() const { return channels / groups; }
  Index row_size() const { return outer * width() * inner; }
  Index example_size() const { return outer * channels * inner; }
};

struct RowNormGradients {
  Pointer dy;
  Pointer dx, dresidual, dscale, dbias;  // Each only if wanted.
};

void RowNormForward(const Backend& backend, Team& team, const RowNorm& norm, float epsilon, Pointer y);
void RowNormBackward(const Backend& backend, Team& team, const RowNorm& norm, const RowNormGradients& gradients);

}  // namespace jax_xsmm
