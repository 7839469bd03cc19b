// Arm's 128-bit vectors.
#pragma once

#include <arm_neon.h>

#include "base/cpu.h"

namespace jax_xsmm {
namespace {
constexpr Features kVectorFeatures = kNeon;
// 20 sums, four vectors of b and one of each row of a leave three registers to spare.
constexpr int kLanes = 4, kTileRows = 5, kTileVectors = 4;
constexpr bool kMultipliesByLane = true;
}  // namespace
}  // namespace jax_xsmm

#include "kernels/simd/four_lanes.h"

namespace jax_xsmm {
namespace {

inline Vec Fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }
inline Doubles Fma(Doubles a, Doubles b, Doubles c) { return vfmaq_f64(c, a, b); }
// With the intrinsic, GCC 12 first copies the lane to all the others, on the pipes that multiply.
template <int kLane>
inline Vec FmaByLane(Words a, Words b, Vec c) {
  asm("fmla %0.4s, %1.4s, %2.s[%c3]" : "+w"(c) : "w"(b), "w"(a), "i"(kLane));
  return c;
}

inline Words Widen(Halves halves) { return vmovl_u16(halves); }
inline Halves ToHalves(Words words) { return vmovn_u32(words); }
inline Doubles LowDoubles(Vec x) { return vcvt_f64_f32(vget_low_f32(x)); }
inline Doubles HighDoubles(Vec x) { return vcvt_high_f64_f32(x); }
inline float SumOfLanes(Vec x) { return vaddvq_f32(x); }
inline float MaxOfLanes(Vec x) { return vmaxvq_f32(x); }
inline unsigned PositiveBits(Vec x) { return vaddvq_u32(Words(x > 0) & Words{1, 2, 4, 8}); }

inline Words MultiplyPairs(Words a, Words b) {
  const int16x8_t left = int16x8_t(a), right = int16x8_t(b);
  return Words(vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)), vmull_high_s16(left, right)));
}

inline SixteenBytes Shuffle(SixteenBytes bytes, SixteenBytes indices) { return vqtbl1q_u8(bytes, indices); }
inline Vec Permute(Vec x, Words lanes) {
  return Vec(Shuffle(SixteenBytes(x), SixteenBytes(lanes * 0x04040404 + 0x03020100)));
}

}  // namespace
}  // namespace jax_xsmm
