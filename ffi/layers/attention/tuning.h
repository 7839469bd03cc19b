// The numbers that decide how fast attention runs.
#pragma once

#include "kernels/product.h"

namespace jax_xsmm {

// Rows of a block of queries. A causal mask wastes half a block's square, and the keys' gradients want deep sums.
constexpr Index kCausalBlockRows = 32, kShortBlockRows = 48, kLongBlockRows = 96, kMostShortQueries = 512;
constexpr Index kBlockScores = 24 << 10;  // Of a block, which stays in L2 with its gradients and its keys.
constexpr Index kMostGradientKeys = 256;  // Of a block of keys, whose gradients are summed in cache.
constexpr Index kKeyBlocksPerThread = 4;  // Where threads share a head, so that those of a causal one finish together.
constexpr Index kMostKeysInPlace = 64;    // That meet queries where they lie, which may be in few sets of the cache.
constexpr Index kMostShortSide = 64, kShortTasksPerThread = 8;  // For heads of one block, their keys and features.
constexpr float kFaintBias = -5000;                             // One that is lower is probably a mask.

}  // namespace jax_xsmm
