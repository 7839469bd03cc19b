// Many products, each so small that planning it, or even calling a tile, would take longer than its sums.
#pragma once

#include "kernels/lanes.h"

namespace jax_xsmm {
namespace {

// One vector of columns of kRows rows. Stores are whole: what they spill is written over later.
template <int kRows, class Lanes>
inline void SmallTile(const SmallProducts& p, const float* a, const float* b, Index b_depth, Vec start, float* c,
                      Lanes lanes) {
  Vec sums[kRows];
  for (int r = 0; r < kRows; ++r) sums[r] = start;
  for (Index k = 0; k < p.depth; ++k) {
    const Vec right = LoadFloats(b + k * b_depth, lanes);
    for (int r = 0; r < kRows; ++r) sums[r] = Fma(Splat(a[r * p.a.outer + k * p.a.depth]), right, sums[r]);
  }
  for (int r = 0; r < kRows; ++r) Store(c + r * p.columns, sums[r]);
}

// Some columns of a b that runs along the depth, as one vector for each depth.
template <class Lanes>
inline void TurnColumns(const float* b, Index stride, Index depth, Lanes columns, float* to) {
  ForEachVector(depth, [&](Index k, auto lanes) {
    Words square[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) square[i] = i < columns ? Load<Words>(b + i * stride + k, lanes) : Words{};
    Transpose(square);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) Store(to + (k + i) * kLanes, square[i]);
  });
}

[[gnu::flatten]] void MultiplySmall(const SmallProducts& arguments) {
  const SmallProducts p = arguments;  // A copy, which the stores cannot alias.
  alignas(64) float turned[kSmallDepth * kLanes];
  for (Index member = 0; member < p.members; ++member) {
    const float *const a = p.a.data + member * p.a.member, *const b = p.b.data + member * p.b.member;
    float* const c = p.c + member * p.rows * p.columns;
    const auto multiply = [&](Index column, auto lanes) {
      const Vec start = p.bias.data ? LoadFloats(p.bias.data + member * p.bias.member + column, lanes) : Vec{};
      if (p.b.outer != 1) TurnColumns(b + column * p.b.outer, p.b.outer, p.depth, lanes, turned);
      const float* const right = p.b.outer == 1 ? b + column : turned;
      const Index right_depth = p.b.outer == 1 ? p.b.depth : kLanes;
      Index row = 0;
      for (; row + 4 <= p.rows; row += 4) {
        SmallTile<4>(p, a + row * p.a.outer, right, right_depth, start, c + row * p.columns + column, lanes);
      }
      for (; row < p.rows; ++row) {
        SmallTile<1>(p, a + row * p.a.outer, right, right_depth, start, c + row * p.columns + column, lanes);
      }
    };
    // The tail goes first, as it spills into the start of the next row.
    const Index whole = p.columns / kLanes * kLanes;
    if (whole < p.columns) multiply(whole, int(p.columns - whole));
    for (Index column = 0; column < whole; column += kLanes) multiply(column, Whole{});
  }
}

}  // namespace
}  // namespace jax_xsmm
