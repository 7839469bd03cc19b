// Matrices of up to kNarrow columns, turned so that their rows lie in the lanes. The compiler finds the shuffles.
#pragma once

#include "kernels/lanes.h"

#ifdef __clang__
#define INDEPENDENT_ITERATIONS
#else
#define INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

namespace jax_xsmm {
namespace {

template <class Body>
[[gnu::always_inline]] inline void WithNarrowWidth(Index width, const Body& body) {
  static_assert(kNarrow == 4);
  width == 1 ? body(Count<1>{}) : width == 2 ? body(Count<2>{}) : width == 3 ? body(Count<3>{}) : body(Count<4>{});
}

// From [rows, width] without gaps to [width, rows].
template <class Width>
inline void Deinterleave(const float* __restrict from, float* __restrict to, Index to_stride, Width width, Index rows) {
  INDEPENDENT_ITERATIONS
  for (Index row = 0; row < rows; ++row) {
    for (int column = 0; column < width; ++column) to[column * to_stride + row] = from[row * width + column];
  }
}

// And back.
inline void Interleave(const float* __restrict from, Index from_stride, float* __restrict to, Index columns,
                       Index rows) {
  WithNarrowWidth(columns, [&](auto width) {
    INDEPENDENT_ITERATIONS
    for (Index row = 0; row < rows; ++row) {
      for (int column = 0; column < width; ++column) to[row * width + column] = from[column * from_stride + row];
    }
  });
}

// Packs float32 that is such a matrix, one way or the other, and says whether it was.
inline bool PackNarrow(const Pack& pack) {
  const float* const from = pack.from.as<float>();
  float* const to = reinterpret_cast<float*>(pack.to);
  const Index stride = pack.to_stride / kWordBytes, outer = pack.outer, depth = pack.depth;
  if (pack.to_panels && pack.depth_stride == 1 && pack.outer_stride == depth && depth > 1 && depth <= kNarrow) {
    if (outer % kPanel) __builtin_memset(to + outer / kPanel * stride, 0, depth * kPanelRowBytes);
    WithNarrowWidth(depth, [&](auto width) {
      for (Index row = 0; row < outer; row += kPanel) {
        Deinterleave(from + row * width, to + row / kPanel * stride, kPanel, width, Min(kPanel, outer - row));
      }
    });
    return true;
  }
  if (!pack.to_panels && pack.outer_stride == 1 && pack.depth_stride == outer && outer > 1 && outer <= kNarrow) {
    WithNarrowWidth(outer, [&](auto width) { Deinterleave(from, to, stride, width, depth); });
    return true;
  }
  return false;
}

}  // namespace
}  // namespace jax_xsmm
