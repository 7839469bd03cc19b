// 128-bit vectors for any CPU: SSE2 on x86.
#pragma once

#include "base/cpu.h"

namespace jax_xsmm {
namespace {
constexpr Features kVectorFeatures = 0;
constexpr int kLanes = 4, kTileRows = 4, kTileVectors = 2;
constexpr bool kMultipliesByLane = false;
}  // namespace
}  // namespace jax_xsmm

#include "kernels/simd/four_lanes.h"

namespace jax_xsmm {
namespace {

inline Vec Fma(Vec a, Vec b, Vec c) { return a * b + c; }
inline Doubles Fma(Doubles a, Doubles b, Doubles c) { return a * b + c; }
inline Words Widen(Halves halves) { return __builtin_convertvector(halves, Words); }
inline Halves ToHalves(Words words) { return __builtin_convertvector(words, Halves); }
inline Doubles LowDoubles(Vec x) { return Doubles{x[0], x[1]}; }
inline Doubles HighDoubles(Vec x) { return Doubles{x[2], x[3]}; }
inline float SumOfLanes(Vec x) { return (x[0] + x[2]) + (x[1] + x[3]); }
inline float MaxOfLanes(Vec x) {
  const Vec pairs = AtLeast(x, Vec{x[2], x[3], x[0], x[1]});
  return pairs[0] < pairs[1] ? pairs[1] : pairs[0];
}
inline unsigned PositiveBits(Vec x) { return (x[0] > 0) | (x[1] > 0) << 1 | (x[2] > 0) << 2 | (x[3] > 0) << 3; }

inline Words MultiplyPairs(Words a, Words b) {
  return Words((Ints(a << 16) >> 16) * (Ints(b << 16) >> 16) + (Ints(a) >> 16) * (Ints(b) >> 16));
}

inline Vec Permute(Vec x, Words lanes) {
  return Vec{x[lanes[0] % 4], x[lanes[1] % 4], x[lanes[2] % 4], x[lanes[3] % 4]};
}

// An index of 0x80 gives zero.
inline SixteenBytes Shuffle(SixteenBytes bytes, SixteenBytes indices) {
  SixteenBytes shuffled{};
  for (int i = 0; i < 16; ++i) shuffled[i] = indices[i] < 16 ? bytes[indices[i] % 16] : 0;
  return shuffled;
}

}  // namespace
}  // namespace jax_xsmm
