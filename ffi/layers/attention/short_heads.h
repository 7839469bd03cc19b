// Heads of one small block, which are over before the general method has made its buffers and plans.
#pragma once

#include "layers/attention/attention.h"

namespace jax_xsmm {

// The same in both passes, so that they compute the same scores.
bool HasShortHeads(const Attention& attention);

void ShortHeadsForward(const Backend& backend, Team& team, const Attention& attention, Heads y, Heads unrounded);
void ShortHeadsBackward(const Backend& backend, Team& team, const Attention& attention,
                        const AttentionGradients& gradients);

}  // namespace jax_xsmm
