// What the kernels of row normalisation are given. They take float32 that is in cache.
#pragma once

#include "base/types.h"

namespace jax_xsmm {

// The mean is centre + offset, which keeps its digits where it dwarfs the deviation.
struct RowStatistics {
  float centre, offset, inverse;
};

// Rows without gaps. Row r finds its scale and bias at (group + r) % groups * group_stride.
struct Rows {
  Index count, width;
  Index group, groups, group_stride;
  const float* x;
  const RowStatistics* statistics;
  const float *scale, *bias;  // Each may be absent.
  const float* result;        // Where the last pass will write, for those before it to fetch; or else x.
  bool is_channel = false;    // Whether a row has one scale and bias, rather than one for each element.
};

// Arrays of one value for each row, and those of sums for each column, are padded to whole panels.
struct RowKernels {
  // The mean of x, if `centred`, and the means of x less that and of its square.
  void (*moments)(const Rows&, bool centred, float* centre, float* offset, float* squares);
  // z = normalised * scale + bias + residual.
  void (*normalize)(const Rows&, const float* residual, float* z);
  // The sums of dz * scale and of that times the normalised row. Adds to dscale and dbias, if they are present.
  // Rows that are channels must come without any of the three.
  void (*gradient_sums)(const Rows&, const float* dz, float* plain, float* weighted, float* dscale, float* dbias);
  // From the means of those sums.
  void (*gradient)(const Rows&, const float* dz, const float* plain, const float* weighted, float* dx);
};

}  // namespace jax_xsmm
