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

// It walks along the side whose rows lie further apart, for a cache line of the other side at a time.
[[gnu::flatten]] inline void TransposeMatrix(Matrix from, Matrix to, Index rows, Index columns) {
  const auto square = [&](Index row, auto height, Index column, auto width) {
    const float* const source = from.origin.as<float>() + row * from.stride + column;
    float* const target = to.origin.as<float>() + column * to.stride + row;
    Words vectors[kLanes];
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) vectors[i] = i < height ? Load<Words>(source + i * from.stride, width) : Words{};
    Transpose(vectors);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes; ++i) {
      if (i < width) Store(target + i * to.stride, vectors[i], height);
    }
  };
  if (rows < kLanes || columns < kLanes) {
    return ForEachVector(rows, [&](Index row, int height) {
      ForEachVector(columns, [&](Index column, int width) { square(row, height, column, width); });
    });
  }
  // The last squares overlap those before them.
  const auto whole = [&](Index row, Index column) {
    square(Min(row, rows - kLanes), Whole{}, Min(column, columns - kLanes), Whole{});
  };
  const bool along_source = from.stride >= to.stride;
  const Index across = along_source ? rows : columns, along = along_source ? columns : rows;
  for (Index first = 0; first < across; first += kPanel) {
    for (Index j = 0; j < along; j += kLanes) {
      for (Index i = first; i < Min(across, first + kPanel); i += kLanes) along_source ? whole(i, j) : whole(j, i);
    }
  }
}

}  // namespace
}  // namespace jax_xsmm
