// 512-bit vectors, with the BW, DQ and VL extensions.
#pragma once

// GCC 12 warns about the deliberately undefined operands inside its own intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#pragma GCC diagnostic ignored "-Wuninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "base/cpu.h"

namespace jax_xsmm {
namespace {
constexpr Features kVectorFeatures = kAvx2 | kAvx512;
constexpr int kLanes = 16, kTileRows = 6, kTileVectors = 4;
constexpr bool kMultipliesByLane = false;
}  // namespace
}  // namespace jax_xsmm

#include "kernels/simd/vectors.h"

namespace jax_xsmm {
namespace {

inline uint64_t FirstBits(int count) { return _bzhi_u64(~uint64_t{0}, count); }

template <class V, class Element>
inline V LoadFirst(const Element* from, int count) {
  const uint64_t bytes = FirstBits(count * sizeof(Element));
  if constexpr (sizeof(Element) == 4)
    return V(_mm512_maskz_loadu_ps(FirstBits(count), from));
  else if constexpr (sizeof(V) == 64)
    return V(_mm512_maskz_loadu_epi8(bytes, from));
  else if constexpr (sizeof(V) == 32)
    return V(_mm256_maskz_loadu_epi8(bytes, from));
  else
    return V(_mm_maskz_loadu_epi8(bytes, from));
}

template <class V, class Element>
inline void StoreFirst(Element* to, V vector, int count) {
  if constexpr (sizeof(Element) == 4)
    _mm512_mask_storeu_ps(to, FirstBits(count), __m512(vector));
  else if constexpr (sizeof(Element) == 2)
    _mm256_mask_storeu_epi16(to, FirstBits(count), __m256i(vector));
  else
    _mm_mask_storeu_epi8(to, FirstBits(count), __m128i(vector));
}

inline Vec Fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
inline Doubles Fma(Doubles a, Doubles b, Doubles c) { return _mm512_fmadd_pd(a, b, c); }

// One correction of a 14-bit estimate is as accurate as the division instruction, and several times faster.
// Left to itself, GCC moves a tile's sums from register to register, and then runs out of them.
inline Vec AddProduct(Vec sums, Vec a, Vec b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}
inline Vec Divide(Vec a, Vec b) {
  const Vec reciprocal = _mm512_rcp14_ps(b), quotient = a * reciprocal;
  return Fma(_mm512_fnmadd_ps(quotient, b, a), reciprocal, quotient);
}
inline Vec AtLeast(Vec x, Vec low) { return _mm512_max_ps(low, x); }
inline Vec AtMost(Vec x, Vec high) { return _mm512_min_ps(high, x); }

inline Vec Permute(Vec x, Words lanes) { return _mm512_permutexvar_ps(__m512i(lanes), x); }

inline Words Widen(Halves halves) { return Words(_mm512_cvtepu16_epi32(__m256i(halves))); }
inline Words Widen(Bytes bytes) { return Words(_mm512_cvtepu8_epi32(__m128i(bytes))); }
inline Halves ToHalves(Words words) { return Halves(_mm512_cvtepi32_epi16(__m512i(words))); }
inline Bytes ToBytes(Words words) { return Bytes(_mm512_cvtepi32_epi8(__m512i(words))); }
inline Words Join(Halves low, Halves high) {
  return Words(_mm512_inserti64x4(_mm512_castsi256_si512(__m256i(low)), __m256i(high), 1));
}
inline Doubles LowDoubles(Vec x) { return _mm512_cvtps_pd(_mm512_castps512_ps256(x)); }
inline Doubles HighDoubles(Vec x) { return _mm512_cvtps_pd(_mm512_extractf32x8_ps(x, 1)); }
inline float SumOfLanes(Vec x) { return _mm512_reduce_add_ps(x); }
inline float MaxOfLanes(Vec x) { return _mm512_reduce_max_ps(x); }
inline unsigned PositiveBits(Vec x) { return _mm512_cmp_ps_mask(x, Vec{}, _CMP_GT_OQ); }
inline Words MultiplyPairs(Words a, Words b) { return Words(_mm512_madd_epi16(__m512i(a), __m512i(b))); }
inline SixteenBytes Shuffle(SixteenBytes bytes, SixteenBytes indices) {
  return SixteenBytes(_mm_shuffle_epi8(__m128i(bytes), __m128i(indices)));
}

// From 64 bytes of each of four rows to 64 words, each of which holds one column.
inline void InterleaveRows(Words (&rows)[4]) {
  // Unpacking stays within each quarter of a vector, so the words are first dealt out to the quarters.
  const __m512i order = __m512i(Words{0, 4, 8, 12, 1, 5, 9, 13, 2, 6, 10, 14, 3, 7, 11, 15});
  __m512i dealt[4];
  for (int i = 0; i < 4; ++i) dealt[i] = _mm512_permutexvar_epi32(order, __m512i(rows[i]));
  const __m512i low[] = {_mm512_unpacklo_epi8(dealt[0], dealt[1]), _mm512_unpacklo_epi8(dealt[2], dealt[3])};
  const __m512i high[] = {_mm512_unpackhi_epi8(dealt[0], dealt[1]), _mm512_unpackhi_epi8(dealt[2], dealt[3])};
  rows[0] = Words(_mm512_unpacklo_epi16(low[0], low[1])), rows[1] = Words(_mm512_unpackhi_epi16(low[0], low[1]));
  rows[2] = Words(_mm512_unpacklo_epi16(high[0], high[1])), rows[3] = Words(_mm512_unpackhi_epi16(high[0], high[1]));
}

// Likewise from 32 halves of each of two rows.
inline void InterleaveRows(Words (&rows)[2]) {
  const __m512i order = _mm512_setr_epi64(0, 4, 1, 5, 2, 6, 3, 7);
  const __m512i even = _mm512_permutexvar_epi64(order, __m512i(rows[0])),
                odd = _mm512_permutexvar_epi64(order, __m512i(rows[1]));
  rows[0] = Words(_mm512_unpacklo_epi16(even, odd)), rows[1] = Words(_mm512_unpackhi_epi16(even, odd));
}

inline void Transpose(Words (&rows)[kLanes]) {
  __m512i a[16], b[16];
  for (int i = 0; i < 16; i += 2) {
    a[i] = _mm512_unpacklo_epi32(__m512i(rows[i]), __m512i(rows[i + 1]));
    a[i + 1] = _mm512_unpackhi_epi32(__m512i(rows[i]), __m512i(rows[i + 1]));
  }
  for (int i = 0; i < 8; ++i) {
    const int first = i / 2 * 4 + i % 2;
    b[2 * i] = _mm512_unpacklo_epi64(a[first], a[first + 2]);
    b[2 * i + 1] = _mm512_unpackhi_epi64(a[first], a[first + 2]);
  }
  for (int i = 0; i < 8; ++i) {
    const int first = i / 4 * 8 + i % 4;
    a[first] = _mm512_shuffle_i32x4(b[first], b[first + 4], 0x88);
    a[first + 4] = _mm512_shuffle_i32x4(b[first], b[first + 4], 0xDD);
  }
  for (int i = 0; i < 8; ++i) {
    rows[i] = Words(_mm512_shuffle_i32x4(a[i], a[i + 8], 0x88));
    rows[i + 8] = Words(_mm512_shuffle_i32x4(a[i], a[i + 8], 0xDD));
  }
}

}  // namespace
}  // namespace jax_xsmm
