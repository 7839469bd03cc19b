// This CPU's instruction sets and cache.
#pragma once

#include "base/types.h"

namespace jax_xsmm {

// Each instruction set includes those before it.
enum class Isa { kPortable, kAvx2, kAvx512, kAvx512Vnni, kAvx512Bf16, kAmx };

// The widest instruction set that may be used. For AMX, this asks the operating system for the tile state.
Isa WidestIsa();

// Whether AVX512_BF16's dot product outruns widening to float32, as on AMD's cores but not on Intel's.
bool HasFastBf16();

// Bytes of one core's second-level cache.
Index L2Bytes();

}  // namespace jax_xsmm
