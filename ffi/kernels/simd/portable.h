// 128-bit vectors through the compiler's own extensions: SSE2 on x86 and NEON on Arm.
#pragma once

#ifdef __aarch64__
#include <arm_neon.h>
#endif

#include "base/cpu.h"

namespace jax_xsmm {
namespace {
constexpr Features kVectorFeatures = 0;
constexpr int kLanes = 4;
#ifdef __aarch64__
constexpr int kTileRows = 6, kTileVectors = 4;
#else
constexpr int kTileRows = 4, kTileVectors = 2;
#endif
}  // namespace
}  // namespace jax_xsmm

#include "kernels/simd/vectors.h"

namespace jax_xsmm {
namespace {

template <class V, class Element>
inline V LoadFirst(const Element* from, int count) {
  V vector{};
  __builtin_memcpy(&vector, from, count * sizeof(Element));
  return vector;
}

template <class V, class Element>
inline void StoreFirst(Element* to, V vector, int count) {
  __builtin_memcpy(to, &vector, count * sizeof(Element));
}

#ifdef __aarch64__
inline Vec Fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
#else
inline Vec Fma(Vec a, Vec b, Vec c) { return a * b + c; }
#endif
inline Doubles Fma(Doubles a, Doubles b, Doubles c) { return a * b + c; }
inline Vec Divide(Vec a, Vec b) { return a / b; }
inline Vec AtLeast(Vec x, Vec low) { return x < low ? low : x; }
inline Vec AtMost(Vec x, Vec high) { return x > high ? high : x; }

inline Words Widen(Halves halves) { return __builtin_convertvector(halves, Words); }
inline Words Widen(Bytes bytes) { return __builtin_convertvector(bytes, Words); }
inline Halves ToHalves(Words words) { return __builtin_convertvector(words, Halves); }
inline Bytes ToBytes(Words words) { return __builtin_convertvector(words, Bytes); }
inline Words Join(Halves low, Halves high) { return Words(__builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7)); }
inline Doubles LowDoubles(Vec x) { return Doubles{x[0], x[1]}; }
inline Doubles HighDoubles(Vec x) { return Doubles{x[2], x[3]}; }
inline float SumOfLanes(Vec x) { return (x[0] + x[2]) + (x[1] + x[3]); }
inline unsigned PositiveBits(Vec x) { return (x[0] > 0) | (x[1] > 0) << 1 | (x[2] > 0) << 2 | (x[3] > 0) << 3; }

inline Words MultiplyPairs(Words a, Words b) {
  return Words((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16));
}

// An index of 0x80 gives zero.
inline SixteenBytes Shuffle(SixteenBytes bytes, SixteenBytes indices) {
#ifdef __aarch64__
  return vqtbl1q_u8(bytes, indices);
#else
  SixteenBytes shuffled{};
  for (int i = 0; i < 16; ++i) shuffled[i] = indices[i] < 16 ? bytes[indices[i] % 16] : 0;
  return shuffled;
#endif
}

inline void Transpose(Words (&rows)[kLanes]) {
  for (int round = 0; round < 2; ++round) {
    const Words a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    rows[0] = __builtin_shufflevector(a, c, 0, 4, 1, 5);
    rows[1] = __builtin_shufflevector(a, c, 2, 6, 3, 7);
    rows[2] = __builtin_shufflevector(b, d, 0, 4, 1, 5);
    rows[3] = __builtin_shufflevector(b, d, 2, 6, 3, 7);
  }
}

}  // namespace
}  // namespace jax_xsmm
