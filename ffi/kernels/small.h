// Many products, each so small that planning it, or even calling a tile, would take longer than its sums.
#pragma once

#include "kernels/lanes.h"

namespace jax_xsmm {
namespace {

// Where the lines of a tile lie, which are rows of one member or else members of one row.
struct SmallLines {
  const float *a, *b, *bias;
  Index a_line, b_line, bias_line, b_depth;
  float* c;
};

// Partial stores can be slow, so this spills into what will be written later, if anything will.
template <class Lanes>
inline void StoreInOrder(const SmallProducts& p, float* to, Vec sums, Lanes lanes) {
  to + kLanes <= p.c + p.members* p.rows* p.columns ? Store(to, sums) : Store(to, sums, lanes);
}

// One vector of columns.
template <int kLines, class Lanes>
inline void SmallTile(const SmallProducts& p, const SmallLines& at, Index first, Lanes lanes) {
  Vec sums[kLines];
#pragma GCC unroll 4
  for (int i = 0; i < kLines; ++i) sums[i] = at.bias ? LoadFloats(at.bias + (first + i) * at.bias_line, lanes) : Vec{};
  const float *a = at.a + first * at.a_line, *b = at.b + first * at.b_line;
  for (Index k = 0; k < p.depth; ++k, a += p.a.depth, b += at.b_depth) {
#pragma GCC unroll 4
    for (int i = 0; i < kLines; ++i) {
      sums[i] = Fma(Splat(a[i * at.a_line]), LoadFloats(b + i * at.b_line, lanes), sums[i]);
    }
  }
#pragma GCC unroll 4
  for (int i = 0; i < kLines; ++i) StoreInOrder(p, at.c + (first + i) * p.columns, sums[i], lanes);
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

// With a depth of 1 and no bias, as in the weight gradient of one row.
inline void OuterProducts(const SmallProducts& p) {
  float* c = p.c;
  for (Index member = 0; member < p.members; ++member) {
    const float *const a = p.a.data + member * p.a.member, *const b = p.b.data + member * p.b.member;
    for (Index row = 0; row < p.rows; ++row, c += p.columns) {
      const Vec left = Splat(a[row * p.a.outer]);
      ForEachVector(p.columns,
                    [&](Index i, auto lanes) { StoreInOrder(p, c + i, left * LoadFloats(b + i, lanes), lanes); });
    }
  }
}

[[gnu::flatten]] void MultiplySmall(const SmallProducts& arguments) {
  const SmallProducts p = arguments;  // A copy, which the stores cannot alias.
  if (p.depth == 1 && p.b.outer == 1 && !p.bias.data) return OuterProducts(p);
  alignas(64) float turned[kSmallDepth * kLanes];
  const bool turns = p.b.outer != 1, by_members = p.rows == 1 && !turns;
  const Index lines = by_members ? p.members : p.rows;
  for (Index member = 0; member < (by_members ? 1 : p.members); ++member) {
    const auto multiply = [&](Index column, auto lanes) {
      const float* const b = p.b.data + member * p.b.member + column * p.b.outer;
      if (turns) TurnColumns(b, p.b.outer, p.depth, lanes, turned);
      const SmallLines at{.a = p.a.data + member * p.a.member,
                          .b = turns ? turned : b,
                          .bias = p.bias.data ? p.bias.data + member * p.bias.member + column : nullptr,
                          .a_line = by_members ? p.a.member : p.a.outer,
                          .b_line = by_members * p.b.member,
                          .bias_line = by_members * p.bias.member,
                          .b_depth = turns ? kLanes : p.b.depth,
                          .c = p.c + member * p.rows * p.columns + column};
      Index line = 0;
      for (; line + 4 <= lines; line += 4) SmallTile<4>(p, at, line, lanes);
      for (; line < lines; ++line) SmallTile<1>(p, at, line, lanes);
    };
    // The tail goes first, as it spills into the start of the next row.
    const Index whole = p.columns / kLanes * kLanes;
    if (whole < p.columns) multiply(whole, int(p.columns - whole));
    for (Index column = 0; column < whole; column += kLanes) multiply(column, Whole{});
  }
}

}  // namespace
}  // namespace jax_xsmm
