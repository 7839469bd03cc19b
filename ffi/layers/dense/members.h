// Many tiny dense layers at once, as `vmap` makes of an ensemble or a population.
#pragma once

#include "layers/dense/dense.h"

namespace jax_xsmm {

constexpr Index kMostMemberWork = 1 << 14;   // Multiply-adds.
constexpr Index kMembersElements = 1 << 14;  // Of the arrays of those that run together, which stay in cache.

// Whether members of this shape do better together than one by one.
bool IsTiny(Index rows, Index inputs, Index outputs);

// What one product of such a member costs, in the multiply-adds of a tile.
constexpr double MemberWork(Index rows, Index inputs, Index outputs) {
  return 8.0 * (rows * inputs + 4) * (outputs + 4);
}

// The layer's arrays are those of the first member. The others' follow without gaps, or else are the same.
struct Members {
  Index count;
  bool share_x, share_kernel, share_bias, share_kept, share_dy;
};

// The kernel must be a plain matrix, or the transpose of one. There must be no scale, and no residual or gate that is
// shared.
void MembersForward(const Backend& backend, const Dense& dense, const Members& members, Pointer y);
void MembersBackward(const Backend& backend, const Dense& dense, const Members& members,
                     const DenseGradients& gradients);

}  // namespace jax_xsmm
