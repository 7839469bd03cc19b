// Loads and stores of whole and partial vectors, for any width.
//
// This and the other kernel headers follow one header from simd/, which supplies the vector types and a few operations.
// All of them live in an anonymous namespace, so no code built for one instruction set can be linked into another.
#pragma once

#include "kernels/backend.h"

namespace jax_xsmm {
namespace {

// A count of lanes is an int for a tail, whose other lanes load as zero and are not stored, or this.
struct Whole {
  constexpr operator int() const { return kLanes; }
};

// A number that is known while compiling.
template <int kCount>
struct Count {
  constexpr operator int() const { return kCount; }
};

constexpr Index Min(Index a, Index b) { return a < b ? a : b; }

// Calls body(index, lanes) for each vector of `count` elements.
template <class Body>
[[gnu::always_inline]] inline void ForEachVector(Index count, const Body& body) {
  Index index = 0;
  for (; index + kLanes <= count; index += kLanes) body(index, Whole{});
  if (index < count) body(index, static_cast<int>(count - index));
}

template <class V, class Element>
inline V Load(const Element* from, Whole = {}) {
  V vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}
template <class V, class Element>
inline V Load(const Element* from, int lanes) {
  return LoadFirst<V>(from, lanes);
}

template <class V, class Element>
inline void Store(Element* to, V vector, Whole = {}) {
  __builtin_memcpy(to, &vector, sizeof vector);
}
template <class V, class Element>
inline void Store(Element* to, V vector, int lanes) {
  StoreFirst(to, vector, lanes);
}

inline Vec Splat(float value) { return value - Vec{}; }

// For a tile's sums. The header in simd/ may overload it.
inline Vec AddProduct(auto sums, Vec a, Vec b) { return Fma(a, b, sums); }

// The upper half of each word is the nearest bfloat16, with ties to even.
inline Words RoundToUpperHalf(Vec x) {
  const Words bits = Words(x);
  return x == x ? bits + 0x7FFF + (bits >> 16 & 1) : bits | 0x400000;
}

// Where an instruction rounds, the header in simd/ overloads these three.
inline Halves ToBfloat16s(auto x) { return ToHalves(RoundToUpperHalf(x) >> 16); }
inline Words ToBfloat16s(auto low, Vec high) { return Join(ToBfloat16s(low), ToBfloat16s(high)); }
inline Words ToPairs(auto even, Vec odd) { return RoundToUpperHalf(even) >> 16 | (RoundToUpperHalf(odd) & 0xFFFF0000); }

template <class Lanes>
inline Vec LoadFloats(const float* from, Lanes lanes) {
  return Load<Vec>(from, lanes);
}
template <class Lanes>
inline Vec LoadFloats(const uint16_t* bfloat16s, Lanes lanes) {
  return Vec(Widen(Load<Halves>(bfloat16s, lanes)) << 16);
}

template <class Lanes>
inline void StoreFloats(float* to, Vec x, Lanes lanes) {
  Store(to, x, lanes);
}
template <class Lanes>
inline void StoreFloats(uint16_t* bfloat16s, Vec x, Lanes lanes) {
  Store(bfloat16s, ToBfloat16s(x), lanes);
}

// From and to float32 or bfloat16.
template <class Lanes>
inline Vec LoadFloats(Pointer from, Index index, Lanes lanes) {
  return from.type == Type::kF32 ? LoadFloats(from.as<float>() + index, lanes)
                                 : LoadFloats(from.as<uint16_t>() + index, lanes);
}
template <class Lanes>
inline void StoreFloats(Pointer to, Index index, Vec x, Lanes lanes) {
  to.type == Type::kF32 ? StoreFloats(to.as<float>() + index, x, lanes)
                        : StoreFloats(to.as<uint16_t>() + index, x, lanes);
}

// A vector in double precision.
struct Wide {
  Doubles low{}, high{};

  static Wide Of(Vec x) { return {LowDoubles(x), HighDoubles(x)}; }
  static Wide At(const double* table) { return {Load<Doubles>(table), Load<Doubles>(table + kLanes / 2)}; }

  // Tables of doubles are padded, so that they can be read and written in whole vectors.
  template <class Lanes>
  void AddTo(double* table, Lanes lanes) const {
    const Wide old = At(table);
    Wide total{old.low + low, old.high + high};
    if (lanes < kLanes) {
      Doubles lane{};
      for (int i = 0; i < kLanes / 2; ++i) lane[i] = i;
      total = {lane < double(lanes) ? total.low : old.low, lane < double(lanes - kLanes / 2) ? total.high : old.high};
    }
    Store(table, total.low);
    Store(table + kLanes / 2, total.high);
  }
};

}  // namespace
}  // namespace jax_xsmm
