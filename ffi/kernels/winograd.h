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

inline bool Has(const Square& square, int row, int column) {
  return row >= square.first_row && row < square.end_row && column >= square.first_column && column < square.end_column;
}

template <class Transform, bool kWhole>
[[gnu::noinline, gnu::flatten]] void TransformSquare(const Square from, const Square to, Index channels) {
  constexpr int kFrom = Transform::kFrom, kTo = Transform::kTo;
  ForEachVector(channels, [&](Index channel, auto lanes) {
    Vec half[kTo][kFrom], in[kFrom], out[kTo];
#pragma GCC unroll 1
    for (int row = 0; row < kFrom; ++row) {
#pragma GCC unroll 6
      for (int i = 0; i < kFrom; ++i) {
        const Index offset = row * from.row_stride + i * from.column_stride + channel;
        in[i] = kWhole || Has(from, row, i) ? LoadFloats(from.array + (from.origin + offset), lanes) : Vec{};
      }
      Transform::Apply(in, out);
#pragma GCC unroll 6
      for (int i = 0; i < kTo; ++i) half[i][row] = out[i];
    }
#pragma GCC unroll 1
    for (int column = 0; column < kTo; ++column) {
      Transform::Apply(half[column], out);
#pragma GCC unroll 6
      for (int i = 0; i < kTo; ++i) {
        if (kWhole || Has(to, i, column))
          Store(to.array + (to.origin + i * to.row_stride + column * to.column_stride + channel), out[i], lanes);
      }
    }
  });
}

template <class Transform>
void TransformOf(const Square& from, const Square& to, Index channels) {
  const bool whole = Has(from, 0, 0) && Has(from, Transform::kFrom - 1, Transform::kFrom - 1) && Has(to, 0, 0) &&
                     Has(to, Transform::kTo - 1, Transform::kTo - 1);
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
