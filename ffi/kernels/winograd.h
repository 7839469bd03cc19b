// Winograd's F(4 x 4, 3 x 3): polynomials are multiplied at the points 0, +-a, +-b and infinity (Toom and Cook).
//
// These points are exact in float32, and lose several times less to rounding than the usual 1 and 2.
#pragma once

#include "kernels/lanes.h"
#include "kernels/window.h"

namespace jax_xsmm {
namespace {

constexpr float kA = 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;
// One over the product of a point's distances to the others.
constexpr float kAtZero = 1 / (kA2 * kB2), kAtA = 1 / (2 * kA2 * (kA2 - kB2)), kAtB = 1 / (2 * kB2 * (kB2 - kA2));

inline Vec Fma(float factor, Vec x, Vec addend) { return Fma(Splat(factor), x, addend); }

// Each is the transform along one axis.
struct InputTransform {
  static constexpr int kFrom = 6, kTo = 6;
  static void Apply(const Vec* x, Vec* to) {
    const Vec even_a = Fma(-kB2, x[2], x[4]), odd_a = Fma(-kB2, x[1], x[3]);
    const Vec even_b = Fma(-kA2, x[2], x[4]), odd_b = Fma(-kA2, x[1], x[3]);
    to[0] = Fma(kA2 * kB2, x[0], Fma(-kA2 - kB2, x[2], x[4]));
    to[1] = Fma(kA, odd_a, even_a), to[2] = Fma(-kA, odd_a, even_a);
    to[3] = Fma(kB, odd_b, even_b), to[4] = Fma(-kB, odd_b, even_b);
    to[5] = Fma(kA2 * kB2, x[1], Fma(-kA2 - kB2, x[3], x[5]));
  }
};

struct KernelTransform {
  static constexpr int kFrom = 3, kTo = 6;
  static void Apply(const Vec* x, Vec* to) {
    const Vec even_a = Fma(kAtA * kA2, x[2], kAtA * x[0]), even_b = Fma(kAtB * kB2, x[2], kAtB * x[0]);
    to[0] = kAtZero * x[0];
    to[1] = Fma(kAtA * kA, x[1], even_a), to[2] = Fma(-kAtA * kA, x[1], even_a);
    to[3] = Fma(kAtB * kB, x[1], even_b), to[4] = Fma(-kAtB * kB, x[1], even_b);
    to[5] = x[2];
  }
};

struct OutputTransform {
  static constexpr int kFrom = 6, kTo = 4;
  static void Apply(const Vec* x, Vec* to) {
    const Vec sum_a = x[1] + x[2], odd_a = x[1] - x[2], sum_b = x[3] + x[4], odd_b = x[3] - x[4];
    to[0] = x[0] + sum_a + sum_b;
    to[1] = Fma(kA, odd_a, kB * odd_b);
    to[2] = Fma(kA2, sum_a, kB2 * sum_b);
    to[3] = Fma(kA2 * kA, odd_a, Fma(kB2 * kB, odd_b, x[5]));
  }
};

struct OutputGradientTransform {
  static constexpr int kFrom = 4, kTo = 6;
  static void Apply(const Vec* x, Vec* to) {
    const Vec even_a = Fma(kA2, x[2], x[0]), odd_a = Fma(kA2, x[3], x[1]);
    const Vec even_b = Fma(kB2, x[2], x[0]), odd_b = Fma(kB2, x[3], x[1]);
    to[0] = x[0];
    to[1] = Fma(kA, odd_a, even_a), to[2] = Fma(-kA, odd_a, even_a);
    to[3] = Fma(kB, odd_b, even_b), to[4] = Fma(-kB, odd_b, even_b);
    to[5] = x[3];
  }
};

struct KernelGradientTransform {
  static constexpr int kFrom = 6, kTo = 3;
  static void Apply(const Vec* x, Vec* to) {
    const Vec sum_a = kAtA * (x[1] + x[2]), sum_b = kAtB * (x[3] + x[4]);
    to[0] = Fma(kAtZero, x[0], sum_a + sum_b);
    to[1] = Fma(kAtA * kA, x[1] - x[2], kAtB * kB * (x[3] - x[4]));
    to[2] = Fma(kA2, sum_a, Fma(kB2, sum_b, x[5]));
  }
};

// One for each of six indices, whether it is in this range.
inline unsigned Bits(Index first, Index end) {
  const auto below = [](Index index) { return index <= 0 ? 0 : (1u << Min(index, 6)) - 1; };
  return below(end) & ~below(first);
}

// Rows and columns that do not exist are tested apart, which costs far less than testing each pixel.
template <class Transform, bool kWhole>
[[gnu::noinline, gnu::flatten]] void TransformSquare(const Square from, const Square to, Index channels) {
  constexpr int kFrom = Transform::kFrom, kTo = Transform::kTo;
  const unsigned from_rows = Bits(from.first_row, from.end_row),
                 from_columns = Bits(from.first_column, from.end_column);
  const unsigned to_rows = Bits(to.first_row, to.end_row), to_columns = Bits(to.first_column, to.end_column);
  const auto has = [](unsigned bits, int index) { return kWhole || bits >> index & 1; };
  ForEachVector(channels, [&](Index channel, auto lanes) {
    Vec half[kTo][kFrom], in[kFrom], out[kTo];
#pragma GCC unroll 1
    for (int row = 0; row < kFrom; ++row) {
      if (!has(from_rows, row)) {
#pragma GCC unroll 6
        for (int i = 0; i < kTo; ++i) half[i][row] = Vec{};
        continue;
      }
#pragma GCC unroll 6
      for (int i = 0; i < kFrom; ++i) {
        const Index offset = row * from.row_stride + i * from.column_stride + channel;
        in[i] = has(from_columns, i) ? LoadFloats(from.array + (from.origin + offset), lanes) : Vec{};
      }
      Transform::Apply(in, out);
#pragma GCC unroll 6
      for (int i = 0; i < kTo; ++i) half[i][row] = out[i];
    }
#pragma GCC unroll 1
    for (int column = 0; column < kTo; ++column) {
      if (!has(to_columns, column)) continue;
      Transform::Apply(half[column], out);
#pragma GCC unroll 6
      for (int i = 0; i < kTo; ++i) {
        // Of the results, only outputs can lie outside an image.
        if (kTo != kTileSide || has(to_rows, i))
          Store(to.array + (to.origin + i * to.row_stride + column * to.column_stride + channel), out[i], lanes);
      }
    }
  });
}

template <class Transform>
void TransformOf(const Square& from, const Square& to, Index channels) {
  const auto is_whole = [](const Square& square, Index side) {
    return square.first_row <= 0 && square.first_column <= 0 && Min(square.end_row, square.end_column) >= side;
  };
  const bool whole = is_whole(from, Transform::kFrom) && is_whole(to, Transform::kTo);
  (whole ? TransformSquare<Transform, true> : TransformSquare<Transform, false>)(from, to, channels);
}

void TransformForWinograd(Winograd which, const Square& from, const Square& to, Index channels) {
  static constexpr void (*kTransforms[])(const Square&, const Square&, Index) = {
      TransformOf<InputTransform>, TransformOf<KernelTransform>, TransformOf<OutputTransform>,
      TransformOf<OutputGradientTransform>, TransformOf<KernelGradientTransform>};
  kTransforms[int(which)](from, to, channels);
}

}  // namespace
}  // namespace jax_xsmm
