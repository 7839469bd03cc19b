// 256-bit vectors, with FMA and BMI2.
#pragma once

#include <immintrin.h>

#include "base/cpu.h"

namespace jax_xsmm {
namespace {
constexpr Features kVectorFeatures = kAvx2;
constexpr int kLanes = 8, kTileRows = 6, kTileVectors = 2;
constexpr bool kMultipliesByLane = false;
}  // namespace
}  // namespace jax_xsmm

#include "kernels/simd/vectors.h"

namespace jax_xsmm {
namespace {

inline __m256i FirstLanes(int count) { return __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < count); }

// Only 32-bit elements have masked loads and stores.
template <class V, class Element>
inline V LoadFirst(const Element* from, int count) {
  if constexpr (sizeof(Element) == 4) {
    return V(_mm256_maskload_ps(reinterpret_cast<const float*>(from), FirstLanes(count)));
  } else {
    V vector{};
    __builtin_memcpy(&vector, from, count * sizeof(Element));
    return vector;
  }
}

template <class V, class Element>
inline void StoreFirst(Element* to, V vector, int count) {
  if constexpr (sizeof(Element) == 4) {
    _mm256_maskstore_ps(reinterpret_cast<float*>(to), FirstLanes(count), __m256(vector));
  } else {
    __builtin_memcpy(to, &vector, count * sizeof(Element));
  }
}

inline Vec Fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
inline Doubles Fma(Doubles a, Doubles b, Doubles c) { return _mm256_fmadd_pd(a, b, c); }
// Left to itself, GCC moves a tile's sums from register to register, and then runs out of the sixteen.
inline Vec AddProduct(Vec sums, Vec a, Vec b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  return sums;
}
inline Vec Divide(Vec a, Vec b) { return a / b; }
inline Vec AtLeast(Vec x, Vec low) { return _mm256_max_ps(low, x); }
inline Vec AtMost(Vec x, Vec high) { return _mm256_min_ps(high, x); }

inline Vec Permute(Vec x, Words lanes) { return _mm256_permutevar8x32_ps(x, __m256i(lanes)); }

inline Words Widen(Halves halves) { return Words(_mm256_cvtepu16_epi32(__m128i(halves))); }
inline Words Widen(Bytes bytes) { return Words(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128((long long)bytes))); }
inline Halves ToHalves(Words words) {
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(__m256i(words)), _mm256_extracti128_si256(__m256i(words), 1)));
}
inline Bytes ToBytes(Words words) {
  const __m128i halves = __m128i(ToHalves(words & 0xFF));
  return Bytes(_mm_cvtsi128_si64(_mm_packus_epi16(halves, halves)));
}
inline Words Join(Halves low, Halves high) { return Words(_mm256_set_m128i(__m128i(high), __m128i(low))); }
inline Doubles LowDoubles(Vec x) { return _mm256_cvtps_pd(_mm256_castps256_ps128(x)); }
inline Doubles HighDoubles(Vec x) { return _mm256_cvtps_pd(_mm256_extractf128_ps(x, 1)); }
inline float SumOfLanes(Vec x) {
  const __m128 half = _mm256_castps256_ps128(x) + _mm256_extractf128_ps(x, 1);
  return (half[0] + half[2]) + (half[1] + half[3]);
}
inline float MaxOfLanes(Vec x) {
  const __m128 half = _mm_max_ps(_mm256_castps256_ps128(x), _mm256_extractf128_ps(x, 1));
  const __m128 pairs = _mm_max_ps(half, _mm_movehl_ps(half, half));
  return _mm_cvtss_f32(_mm_max_ss(pairs, _mm_movehdup_ps(pairs)));
}
inline unsigned PositiveBits(Vec x) { return _mm256_movemask_ps(__m256(x > 0)); }
inline Words MultiplyPairs(Words a, Words b) { return Words(_mm256_madd_epi16(__m256i(a), __m256i(b))); }

inline SixteenBytes Shuffle(SixteenBytes bytes, SixteenBytes indices) {
  return SixteenBytes(_mm_shuffle_epi8(__m128i(bytes), __m128i(indices)));
}

inline void Transpose(Words (&rows)[kLanes]) {
  __m256i pairs[8], quads[8];
  for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_epi32(__m256i(rows[i]), __m256i(rows[i + 1]));
    pairs[i + 1] = _mm256_unpackhi_epi32(__m256i(rows[i]), __m256i(rows[i + 1]));
  }
  for (int i = 0; i < 4; ++i) {
    const int first = i / 2 * 4 + i % 2;
    quads[2 * i] = _mm256_unpacklo_epi64(pairs[first], pairs[first + 2]);
    quads[2 * i + 1] = _mm256_unpackhi_epi64(pairs[first], pairs[first + 2]);
  }
  for (int i = 0; i < 4; ++i) {
    rows[i] = Words(_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x20));
    rows[i + 4] = Words(_mm256_permute2x128_si256(quads[i], quads[i + 4], 0x31));
  }
}

}  // namespace
}  // namespace jax_xsmm
