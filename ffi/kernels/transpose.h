// Transposing float32.
#pragma once

#include "kernels/narrow.h"

namespace jax_xsmm {
namespace {

// It walks along the side whose rows lie further apart, for a cache line of the other side at a time.
[[gnu::flatten]] inline void TransposeMatrix(Matrix from, Matrix to, Index rows, Index columns) {
  if (rows <= kNarrow && to.stride == rows)
    return Interleave(from.origin.as<float>(), from.stride, to.origin.as<float>(), rows, columns);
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
