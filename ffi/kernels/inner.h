// Products with only a few rows or columns, whose operands both run along the depth: vectors do too, and the large
// operand is read where it lies.
#pragma once

#include "kernels/dot.h"

namespace jax_xsmm {
namespace {

constexpr int kInnerCount = 8;

struct InnerOperand {
  const char* data;
  Index count, stride, batch_stride, c_stride;
};

// The products of one row of `few` with kCount rows of `many`.
template <class Product, int kCount>
[[gnu::flatten]] void InnerTile(const Dot& dot, const InnerOperand& few, Index one, const InnerOperand& many,
                                Index first) {
  Vec sums[kCount] = {};
  const Index ahead = many.stride * (many.stride < 512 ? 4 * kInnerCount : kInnerCount);
  for (Index entry = 0; entry < dot.batch; ++entry) {
    const char* single = few.data + entry * few.batch_stride + one * few.stride;
    const char* rows = many.data + entry * many.batch_stride + first * many.stride;
    ForEachVector(dot.words, [&](Index word, auto lanes) {
      const Words shared = Load<Words>(AsWords(single) + word, lanes);
      if (one == 0 && word % kPanel == 0) {  // A core's own prefetcher does not follow so many short streams.
#pragma GCC unroll 8
        for (int i = 0; i < kCount; ++i) Fetch(AsWords(rows + ahead + i * many.stride) + word);
      }
#pragma GCC unroll 8
      for (int i = 0; i < kCount; ++i) {
        const Words own = Load<Words>(AsWords(rows + i * many.stride) + word, lanes);
        for (int step = 0; step < Product::kSteps; ++step) {
          sums[i] = Product::Add(sums[i], Product::Select(shared, step), Product::Select(own, step));
        }
      }
    });
  }
#pragma GCC unroll 8
  for (int i = 0; i < kCount; ++i) {
    float& c = *reinterpret_cast<float*>(dot.c + one * few.c_stride + (first + i) * many.c_stride);
    c = SumOfLanes(sums[i]) + (dot.start == Start::kZero ? 0 : c);
  }
}

template <class Product>
void InnerProducts(const Dot& dot) {
  const InnerOperand a{dot.a, dot.rows, dot.a_row, dot.a_batch, dot.c_row};
  const InnerOperand b{dot.b, dot.columns, dot.b_panel, dot.b_batch, kWordBytes};
  const InnerOperand &few = a.count < b.count ? a : b, &many = a.count < b.count ? b : a;
  for (Index first = 0; first < many.count;) {
    const bool whole = first + kInnerCount <= many.count;
    for (Index one = 0; one < few.count; ++one) {
      (whole ? InnerTile<Product, kInnerCount> : InnerTile<Product, 1>)(dot, few, one, many, first);
    }
    first += whole ? kInnerCount : 1;
  }
}

template <class Product>
constexpr DotKernel InnerKernelOf(DotKind kind, Format format) {
  return {kind, format, format, {kInnerCount, kInnerCount}, kVectorFeatures, InnerProducts<Product>};
}

}  // namespace
}  // namespace jax_xsmm
