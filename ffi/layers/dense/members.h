// Many tiny dense layers at once, as `vmap` makes of an ensemble or a population.
#pragma once

#include "layers/dense/dense.h"

namespace jax_xsmm {

// Whether members of this shape do better together than one by one.
bool IsTiny(Index rows, Index inputs, Index outputs);

// The layer's arrays are those of the first member. The others' follow without gaps, or else are the same.
struct Members {
  Index count;
  bool share_x, share_kernel, share_bias, share_kept, share_dy;
};

// The kernel must be a plain matrix, or the transpose of one.
void MembersForward(const Backend& backend, const Dense& dense, const Members& members, const float* bias, Pointer y);
void MembersBackward(const Backend& backend, const Dense& dense, const Members& members,
                     const DenseGradients& gradients);

}  // namespace jax_xsmm
