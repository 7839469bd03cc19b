// Depthwise convolution and pooling.
#pragma once

#include "kernels/lanes.h"
#include "kernels/window.h"

namespace jax_xsmm {
namespace {

// Loads elements of one type, which is chosen outside the loops.
template <class Element, bool kRounds = false>
struct Loader {
  template <class Lanes>
  Vec operator()(Pointer array, Index index, Lanes lanes) const {
    const Vec x = LoadFloats(array.as<Element>() + index, lanes);
    return kRounds ? Vec(RoundToUpperHalf(x) & 0xFFFF0000) : x;
  }
};

// Calls body(window, load, pixel, how many, channel, lanes), for four pixels at once where it can.
template <bool kMayRound, class Body>
[[gnu::always_inline]] inline void ForEachBlock(const Window& arguments, const Body& body) {
  const auto typed = [&](auto load) __attribute__((noinline, flatten)) {
    const Window w = arguments;  // A copy, which the stores cannot alias.
    Index pixel = 0;
    for (; pixel + 4 <= w.pixels; pixel += 4) {
      ForEachVector(w.channels, [&](Index channel, auto lanes) { body(w, load, pixel, Count<4>{}, channel, lanes); });
    }
    for (; pixel < w.pixels; ++pixel) {
      ForEachVector(w.channels, [&](Index channel, auto lanes) { body(w, load, pixel, Count<1>{}, channel, lanes); });
    }
  };
  if (arguments.from.type == Type::kBf16) return typed(Loader<uint16_t>{});
  if constexpr (kMayRound) {
    if (arguments.rounds) return typed(Loader<float, true>{});
  }
  typed(Loader<float>{});
}

// to = factor * sum of term(value, its index, tap, channel, lanes).
template <bool kMayRound, class Term>
[[gnu::always_inline]] inline void SumOfTaps(const Window& arguments, const Term& term) {
  ForEachBlock<kMayRound>(
      arguments, [&](const Window& w, auto load, Index pixel, auto pixels, Index channel, auto lanes) {
        constexpr int kPixels = decltype(pixels){};
        Vec sums[kPixels] = {};
        for (const Tap* tap = w.taps; tap != w.taps + w.count; ++tap) {
          const Index first = tap->pixel * w.channels + pixel * w.from_stride + channel;
#pragma GCC unroll 4
          for (int i = 0; i < kPixels; ++i) {
            const Index index = first + i * w.from_stride;
            sums[i] = term(w, sums[i], load(w.from, index, lanes), index, tap->place, channel, lanes);
          }
        }
#pragma GCC unroll 4
        for (int i = 0; i < kPixels; ++i)
          StoreFloats(w.to, (pixel + i) * w.to_stride + channel, sums[i] * w.factor, lanes);
      });
}

void Weigh(const Window& arguments) {
  SumOfTaps<true>(arguments, [](const Window& w, Vec sum, Vec x, Index, Index place, Index channel, auto lanes) {
    return Fma(x, LoadFloats(w.weights + place * w.channels + channel, lanes), sum);
  });
}

void SumWindow(const Window& arguments) {
  SumOfTaps<false>(arguments, [](const Window&, Vec sum, Vec x, Index, Index, Index, auto) { return sum + x; });
}

void Route(const Window& arguments) {
  SumOfTaps<false>(arguments, [](const Window& w, Vec sum, Vec dy, Index index, Index place, Index, auto lanes) {
    const Words places = w.places.type == Type::kU8 ? Widen(Load<Bytes>(w.places.as<uint8_t>() + index, lanes))
                                                    : Widen(Load<Halves>(w.places.as<uint16_t>() + index, lanes));
    return sum + (places == uint32_t(place) ? dy : Vec{});
  });
}

// The first of equal values wins, and the first NaN wins over all.
void MaxWindow(const Window& arguments) {
  ForEachBlock<false>(arguments, [](const Window& w, auto load, Index pixel, auto pixels, Index channel, auto lanes) {
    constexpr int kPixels = decltype(pixels){};
    Vec best[kPixels];
    Words places[kPixels];
#pragma GCC unroll 4
    for (int i = 0; i < kPixels; ++i) {
      best[i] = Splat(-__builtin_inff()), places[i] = Words{} + uint32_t(w.count ? w.taps->place : 0xFFFF);
    }
    for (const Tap* tap = w.taps; tap != w.taps + w.count; ++tap) {
      const Index first = tap->pixel * w.channels + pixel * w.from_stride + channel;
#pragma GCC unroll 4
      for (int i = 0; i < kPixels; ++i) {
        const Vec x = load(w.from, first + i * w.from_stride, lanes);
        const Ints wins = ~(x <= best[i]) & (best[i] == best[i]);
        best[i] = wins ? x : best[i], places[i] = wins ? Words{} + uint32_t(tap->place) : places[i];
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kPixels; ++i) {
      const Index index = (pixel + i) * w.to_stride + channel;
      StoreFloats(w.to, index, best[i], lanes);
      if (!w.places) continue;
      w.places.type == Type::kU8 ? Store(w.places.as<uint8_t>() + index, ToBytes(places[i]), lanes)
                                 : Store(w.places.as<uint16_t>() + index, ToHalves(places[i]), lanes);
    }
  });
}

// `to` is float32 here, and rounded already.
void WeightGradient(const Window& arguments) {
  const auto typed = [&](auto load) __attribute__((noinline, flatten)) {
    const Window w = arguments;
    const auto add = [&](const Tap* taps, auto count) {
      ForEachVector(w.channels, [&](Index channel, auto lanes) {
        constexpr int kTaps = decltype(count){};
        Vec sums[kTaps] = {};
        for (Index pixel = 0; pixel < w.pixels; ++pixel) {
          const Vec dz = LoadFloats(w.to.as<float>() + pixel * w.to_stride + channel, lanes);
#pragma GCC unroll 9
          for (int i = 0; i < kTaps; ++i) {
            sums[i] =
                Fma(load(w.from, taps[i].pixel * w.channels + pixel * w.from_stride + channel, lanes), dz, sums[i]);
          }
        }
#pragma GCC unroll 9
        for (int i = 0; i < kTaps; ++i) {
          float* const total = w.weights + taps[i].place * w.channels + channel;
          Store(total, LoadFloats(total, lanes) + sums[i], lanes);
        }
      });
    };
    Index tap = 0;
    for (; tap + 9 <= w.count; tap += 9) add(w.taps + tap, Count<9>{});
    for (; tap + 3 <= w.count; tap += 3) add(w.taps + tap, Count<3>{});
    for (; tap < w.count; ++tap) add(w.taps + tap, Count<1>{});
  };
  if (arguments.from.type == Type::kBf16) return typed(Loader<uint16_t>{});
  arguments.rounds ? typed(Loader<float, true>{}) : typed(Loader<float>{});
}

}  // namespace
}  // namespace jax_xsmm
