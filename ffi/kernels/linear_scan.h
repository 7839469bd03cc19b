// The steps of h = a * h + b, in real or complex numbers.
#pragma once

#include "kernels/lanes.h"

namespace jax_xsmm {
namespace {

// Each lane gets the one whose index is its own, with the last bit changed like this.
template <int kOr, int kXor, int... kLane>
inline Vec WithinPairs(Vec x) {
  if constexpr (sizeof...(kLane) == kLanes) {
    return __builtin_shufflevector(x, x, ((kLane | kOr) ^ kXor)...);
  } else {
    return WithinPairs<kOr, kXor, kLane..., sizeof...(kLane)>(x);
  }
}

template <bool kPairs, bool kConjugate>
struct Factor {
  Vec real, imaginary{};

  explicit Factor(Vec a) : real(a) {
    if constexpr (kPairs) {
      Vec signs{};
      for (int i = 0; i < kLanes; ++i) signs[i] = i % 2 == kConjugate ? -1 : 1;
      real = WithinPairs<1, 1>(a), imaginary = WithinPairs<1, 0>(a) * signs;
    }
  }

  Vec Times(Vec x, Vec added = Vec{}) const {
    return Fma(real, x, kPairs ? Fma(imaginary, WithinPairs<0, 1>(x), added) : added);
  }
  Vec Cleared(Vec x) const { return ((real == 0) & (imaginary == 0)) ? Vec{} : x; }
};

// Masked loads and stores are slow on some CPUs, and a lone column has nothing to hide that behind.
template <class V, class Element, int kCount>
inline V Load(const Element* from, Count<kCount>) {
  V vector{};
  for (int i = 0; i < kCount; ++i) vector[i] = from[i];
  return vector;
}
template <class V, class Element, int kCount>
inline void Store(Element* to, V vector, Count<kCount>) {
  for (int i = 0; i < kCount; ++i) to[i] = vector[i];
}

// One step of one vector of columns. Gives the next state.
template <bool kPairs, bool kBackward, class Lanes>
inline Vec TakeLinearStep(const LinearSteps& run, Index step, Index i, Lanes lanes, Vec state) {
  const Vec a = LoadFloats(run.a.Row(step), i, lanes), drive = LoadFloats(run.b.Row(step), i, lanes);
  const Factor<kPairs, kBackward> factor(a);
  const auto scaled = [&](Vec x, Vec added) { return factor.Times(run.clears ? factor.Cleared(x) : x, added); };
  const Vec result = kBackward ? state + drive : scaled(state, drive);
  if (run.h) StoreFloats(run.h.Row(step), i, result, lanes);
  if (run.decay) Store(run.decay + i, Factor<kPairs, false>(a).Times(Load<Vec>(run.decay + i, lanes)), lanes);
  if (kBackward && run.da) {
    const Pointer began = step + 1 < run.steps ? run.began.Row(step) : run.last_began, da = run.da.Row(step);
    const Vec before = began ? LoadFloats(began, i, lanes) : Vec{};
    const Vec so_far = run.da.stride ? Vec{} : LoadFloats(da, i, lanes);
    StoreFloats(da, i, Factor<kPairs, true>(before).Times(result, so_far), lanes);
  }
  return kBackward ? scaled(result, Vec{}) : result;
}

template <bool kPairs, bool kBackward>
[[gnu::flatten]] void TakeLinearSteps(const LinearSteps& arguments) {
  constexpr Index kNarrow = 3;
  const LinearSteps run = arguments;  // A copy, which the stores cannot alias.
  if (run.width <= kNarrow) {
    constexpr Count<1 + kPairs> kNumber;
    for (Index i = 0; i < run.width; i += kNumber) {
      Vec state = Load<Vec>(run.state + i, kNumber);
      for (Index step = 0; step < run.steps; ++step)
        state = TakeLinearStep<kPairs, kBackward>(run, step, i, kNumber, state);
      Store(run.state + i, state, kNumber);
    }
    return;
  }
  for (Index step = 0; step < run.steps; ++step) {
    ForEachVector(run.width, [&](Index i, auto lanes) {
      Store(run.state + i, TakeLinearStep<kPairs, kBackward>(run, step, i, lanes, Load<Vec>(run.state + i)));
    });
  }
}

template <bool kBackward>
void TakeLinearSteps(const LinearSteps& run) {
  run.pairs ? TakeLinearSteps<true, kBackward>(run) : TakeLinearSteps<false, kBackward>(run);
}

}  // namespace
}  // namespace jax_xsmm
