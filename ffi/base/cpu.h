// This CPU's features and cache.
#pragma once

#include "base/types.h"

namespace jax_xsmm {

// What a CPU may have, one bit each. No bit implies another.
using Features = uint32_t;
enum Feature : Features {
  kAvx2 = 1 << 0,    // With FMA and BMI2.
  kAvx512 = 1 << 1,  // F, BW, DQ and VL.
  kAvx512Vnni = 1 << 2,
  kAvx512Vbmi2 = 1 << 3,
  kAvx512Bf16 = 1 << 4,
  kFastBf16 = 1 << 5,  // The bfloat16 dot product is known to outrun widening to float32, as on AMD's cores.
  kAmx = 1 << 6,       // bfloat16 and int8 tiles, with the operating system's leave to use them.
  kNeon = 1 << 7,
  kNeonDot = 1 << 8,   // sdot and udot.
  kNeonBf16 = 1 << 9,  // bfdot.
};

Features CpuFeatures();

[[gnu::always_inline]] constexpr bool Includes(Features features, Features needs) { return (needs & ~features) == 0; }

// Bytes of one core's second-level cache.
Index L2Bytes();

}  // namespace jax_xsmm
