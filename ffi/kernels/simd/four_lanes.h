// What 128-bit vectors have in common, through the compiler's own extensions.
#pragma once

#include "kernels/simd/vectors.h"

namespace jax_xsmm {
namespace {

template <class Element, int kBytes>
struct LanesOf {
  typedef Element Vector __attribute__((vector_size(kBytes)));
  static constexpr int kCount = kBytes / sizeof(Element);
};

// Lane by lane: a copy of unknown length would be a call, round which every register is saved.
template <class V, class Element>
inline V LoadFirst(const Element* from, int count) {
  using Lanes = LanesOf<Element, sizeof(V)>;
  typename Lanes::Vector vector{};
#pragma GCC unroll 16
  for (int i = 0; i < Lanes::kCount; ++i) {
    if (i >= count) break;
    Element element;
    __builtin_memcpy(&element, from + i, sizeof element);
    vector[i] = element;
  }
  return V(vector);
}

template <class V, class Element>
inline void StoreFirst(Element* to, V vector, int count) {
  using Lanes = LanesOf<Element, sizeof(V)>;
#pragma GCC unroll 16
  for (int i = 0; i < Lanes::kCount; ++i) {
    if (i >= count) break;
    const Element element = typename Lanes::Vector(vector)[i];
    __builtin_memcpy(to + i, &element, sizeof element);
  }
}

inline Vec Divide(Vec a, Vec b) { return a / b; }
inline Vec AtLeast(Vec x, Vec low) { return x < low ? low : x; }
inline Vec AtMost(Vec x, Vec high) { return x > high ? high : x; }

inline Words Widen(Bytes bytes) { return __builtin_convertvector(bytes, Words); }
inline Bytes ToBytes(Words words) { return __builtin_convertvector(words, Bytes); }
inline Words Join(Halves low, Halves high) { return Words(__builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7)); }

inline void Transpose(Words (&rows)[kLanes]) {
  for (int round = 0; round < 2; ++round) {
    const Words a = rows[0], b = rows[1], c = rows[2], d = rows[3];
    rows[0] = __builtin_shufflevector(a, c, 0, 4, 1, 5);
    rows[1] = __builtin_shufflevector(a, c, 2, 6, 3, 7);
    rows[2] = __builtin_shufflevector(b, d, 0, 4, 1, 5);
    rows[3] = __builtin_shufflevector(b, d, 2, 6, 3, 7);
  }
}

}  // namespace
}  // namespace jax_xsmm
