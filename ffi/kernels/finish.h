// The first steps of an epilogue, on sums that are still in registers.
#pragma once

#include "kernels/lanes.h"

namespace jax_xsmm {
namespace {

// `steps` are the first of an epilogue's parts, and `last` counts the lanes of each row's last vector.
template <int kRows, int kVectors, class Lanes>
[[gnu::always_inline]] inline void Finish(const Epilogue& steps, Vec (&sums)[kRows][kVectors], Index row, Index column,
                                          Lanes last) {
  const auto load = [&](const float* from, int v) __attribute__((always_inline)) {
    from += column + v * kLanes;
    return v == kVectors - 1 ? LoadFloats(from, last) : LoadFloats(from, Whole{});
  };
  const auto each = [&](auto body) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) body(sums[r][v], r, v);
    }
  };
  if (const float* const shift = steps.shift) each([&](Vec& sum, int, int v) { sum += load(shift, v); });
  if (const Matrix product = steps.product) {
    each([&](Vec& sum, int r, int v) {
      float* const to = product.origin.as<float>() + (row + r) * product.stride + column + v * kLanes;
      v == kVectors - 1 ? Store(to, sum, last) : Store(to, sum);
    });
  }
  if (const float *const scale = steps.scale, *const bias = steps.bias; scale && bias) {
    each([&](Vec& sum, int, int v) { sum = Fma(sum, load(scale, v), load(bias, v)); });
  } else if (scale) {
    each([&](Vec& sum, int, int v) { sum *= load(scale, v); });
  } else if (bias) {
    each([&](Vec& sum, int, int v) { sum += load(bias, v); });
  }
  if (const Matrix residual = steps.residual) {
    each([&](Vec& sum, int r, int v) { sum += load(residual.origin.as<float>() + (row + r) * residual.stride, v); });
  }
  if (steps.activation == Activation::kNone) return;
  const Vec low = Splat(steps.activation.constants.low), high = Splat(steps.activation.constants.high);
  each([&](Vec& sum, int, int) { sum = AtLeast(sum, low); });
  if (steps.activation != Activation::kRelu) each([&](Vec& sum, int, int) { sum = AtMost(sum, high); });
}

// What Finish will read and write for this many columns of a row.
[[gnu::always_inline]] inline void FetchForFinish(const Epilogue& steps, Index row, Index column, Index columns) {
  if (steps.residual) Fetch(steps.residual.origin.as<float>() + row * steps.residual.stride + column, columns * 4);
  if (steps.product) Fetch(steps.product.origin.as<float>() + row * steps.product.stride + column, columns * 4);
}

}  // namespace
}  // namespace jax_xsmm
