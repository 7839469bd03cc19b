// 512-bit vectors, with the instructions that round to bfloat16. They take denormal numbers for zero.
#pragma once

#include "kernels/simd/avx512.h"

namespace jax_xsmm {
namespace {

inline Halves ToBfloat16s(Vec x) { return Halves(_mm512_cvtneps_pbh(x)); }
inline Words ToBfloat16s(Vec low, Vec high) { return Words(_mm512_cvtne2ps_pbh(high, low)); }

inline Words ToPairs(Vec even, Vec odd) {
  const Words order = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + (kLanes << 16);
  return Words(_mm512_permutexvar_epi16(__m512i(order), __m512i(ToBfloat16s(even, odd))));
}

}  // namespace
}  // namespace jax_xsmm
