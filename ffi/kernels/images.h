// Passes over whole images, whose rows are pixels.
#pragma once

#include "kernels/lanes.h"

namespace jax_xsmm {
namespace {

[[gnu::flatten]] inline void SumRows(Matrix from, float* sums, Index rows, Index columns) {
  constexpr int kRows = 8;
  const auto typed = [&](const auto* elements) {
    const auto add = [&]<int kCount>(Index row, Count<kCount>) {
      ForEachVector(columns, [&](Index i, auto lanes) {
        Vec sum{};
#pragma GCC unroll 8
        for (int r = 0; r < kCount; ++r) {
          Fetch(elements + (row + r + 2 * kRows) * from.stride + i);
          sum += LoadFloats(elements + (row + r) * from.stride + i, lanes);
        }
        Store(sums + i, row ? sum + LoadFloats(sums + i, lanes) : sum, lanes);
      });
    };
    Index row = 0;
    for (; row + kRows <= rows; row += kRows) add(row, Count<kRows>{});
    for (; row < rows; ++row) add(row, Count<1>{});
  };
  from.origin.type == Type::kF32 ? typed(from.origin.as<float>()) : typed(from.origin.as<uint16_t>());
}

[[gnu::flatten]] inline void ScaleColumns(Matrix from, const float* factors, Matrix to, Index rows, Index columns) {
  for (Index row = 0; row < rows; ++row) {
    float *const source = from.Row(row).as<float>(), *const target = to.Row(row).as<float>();
    ForEachVector(columns, [&](Index i, auto lanes) {
      Store(target + i, LoadFloats(source + i, lanes) * LoadFloats(factors + i, lanes), lanes);
    });
  }
}

}  // namespace
}  // namespace jax_xsmm
