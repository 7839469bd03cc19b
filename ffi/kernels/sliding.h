// Pooling, a depthwise kernel's gradient, and filters of one channel.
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

// Fetches the upcoming memory at the pace of a loop that does `elements` in each round.
class Fetcher {
 public:
  Fetcher(const Upcoming (&upcoming)[2], Index elements)
      : next_{upcoming[0].next, upcoming[1].next},
        step_{Index(upcoming[0].bytes * elements), Index(upcoming[1].bytes * elements)} {}

  void operator()() {
    for (int i = 0; i < 2; next_[i] += step_[i], ++i) Fetch(reinterpret_cast<const char*>(next_[i]), step_[i]);
  }

 private:
  uintptr_t next_[2];
  const Index step_[2];
};

// Four vectors of outputs that have the same taps, or one: neighbouring pixels, or channels of one pixel.
template <int kCount, bool kOnePixel = false>
struct Block {
  static constexpr int kVectors = kCount;
  Index pixel, channel;

  Index Channel(int i) const { return channel + (kOnePixel ? i * kLanes : 0); }
  Index At(int i, Index stride) const { return (pixel + (kOnePixel ? 0 : i)) * stride + Channel(i); }
};

// Calls body(window, load, block, lanes) for all of the outputs: in the order of memory, unless pixels are too
// short to fill a block.
template <class Body>
[[gnu::always_inline]] inline void ForEachBlock(const Window& arguments, const Body& body) {
  const auto typed = [&](auto load) __attribute__((noinline, flatten)) {
    const Window w = arguments;  // A copy, which the stores cannot alias.
    Fetcher fetch(w.upcoming, 4 * Min(kLanes, w.channels));
    Index pixel = 0;
    for (; pixel + 4 <= w.pixels && w.channels < 4 * kLanes; pixel += 4) {
      ForEachVector(w.channels, [&](Index channel, auto lanes) {
        fetch();
        body(w, load, Block<4>{pixel, channel}, lanes);
      });
    }
    for (; pixel < w.pixels; ++pixel) {
      Index channel = 0;
      for (; channel + 4 * kLanes <= w.channels; channel += 4 * kLanes) {
        fetch();
        body(w, load, Block<4, true>{pixel, channel}, Whole{});
      }
      ForEachVector(w.channels - channel,
                    [&](Index rest, auto lanes) { body(w, load, Block<1>{pixel, channel + rest}, lanes); });
    }
  };
  arguments.from.type == Type::kBf16 ? typed(Loader<uint16_t>{}) : typed(Loader<float>{});
}

// to = factor * sum of term(window, value, its index, place, lanes).
template <class Term>
[[gnu::always_inline]] inline void SumOfTaps(const Window& arguments, const Term& term) {
  ForEachBlock(arguments, [&](const Window& w, auto load, auto block, auto lanes) {
    constexpr int kVectors = decltype(block)::kVectors;
    Vec sums[kVectors] = {};
    for (const Tap* tap = w.taps; tap != w.taps + w.count; ++tap) {
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) {
        const Index index = tap->pixel * w.channels + block.At(i, w.from_stride);
        sums[i] += term(w, load(w.from, index, lanes), index, tap->place, lanes);
      }
    }
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) StoreFloats(w.to, block.At(i, w.to_stride), sums[i] * w.factor, lanes);
  });
}

void SumWindow(const Window& arguments) {
  SumOfTaps(arguments, [](const Window&, Vec x, Index, Index, auto) { return x; });
}

void Route(const Window& arguments) {
  SumOfTaps(arguments, [](const Window& w, Vec dy, Index index, Index place, auto lanes) {
    const Words places = w.places.type == Type::kU8 ? Widen(Load<Bytes>(w.places.as<uint8_t>() + index, lanes))
                                                    : Widen(Load<Halves>(w.places.as<uint16_t>() + index, lanes));
    return places == uint32_t(place) ? dy : Vec{};
  });
}

// The first of equal values wins, and the first NaN wins over all.
void MaxWindow(const Window& arguments) {
  ForEachBlock(arguments, [](const Window& w, auto load, auto block, auto lanes) {
    constexpr int kVectors = decltype(block)::kVectors;
    Vec best[kVectors];
    Words places[kVectors];
    const auto search = [&](auto meet) {
#pragma GCC unroll 4
      for (int i = 0; i < kVectors; ++i) {
        best[i] = Splat(-__builtin_inff()), places[i] = Words{} + uint32_t(w.count ? w.taps->place : 0xFFFF);
      }
      for (const Tap* tap = w.taps; tap != w.taps + w.count; ++tap) {
        const Words place = Words{} + uint32_t(tap->place);
#pragma GCC unroll 4
        for (int i = 0; i < kVectors; ++i) {
          meet(i, load(w.from, tap->pixel * w.channels + block.At(i, w.from_stride), lanes), place);
        }
      }
    };
    // A plain maximum loses NaN, which a sum keeps. Places rise from tap to tap.
    Vec sums[2] = {};
    if (w.places) {
      search([&](int i, Vec x, Words place) {
        const Words won = Words(x > best[i]) & place;
        places[i] = won > places[i] ? won : places[i], best[i] = AtLeast(best[i], x), sums[i % 2] += x;
      });
    } else {
      search([&](int i, Vec x, Words) { best[i] = AtLeast(best[i], x), sums[i % 2] += x; });
    }
    if (const Vec sum = sums[0] + sums[1]; PositiveBits(sum != sum ? Splat(1) : Vec{})) {
      search([&](int i, Vec x, Words place) {
        const Ints wins = ~(x <= best[i]) & (best[i] == best[i]);
        best[i] = wins ? x : best[i], places[i] = wins ? place : places[i];
      });
    }
#pragma GCC unroll 4
    for (int i = 0; i < kVectors; ++i) {
      const Index index = block.At(i, w.to_stride);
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
    Fetcher fetch(w.upcoming, w.pixels * Min(kLanes, w.channels));
    const auto add = [&](const Tap* taps, auto count) {
      ForEachVector(w.channels, [&](Index channel, auto lanes) {
        if (taps == w.taps) fetch();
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

template <int kVectors, class Lanes>
inline void CorrelateVectors(const float* x, const float* weights, Index terms, float* totals, Lanes last) {
  const auto load = [last](const float* from, int v) {
    return v == kVectors - 1 ? LoadFloats(from + v * kLanes, last) : LoadFloats(from + v * kLanes, Whole{});
  };
  Vec sums[kVectors] = {};
  for (Index term = 0; term < terms; ++term) {
    const Vec weight = Splat(weights[term]);
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) sums[v] = Fma(load(x + term, v), weight, sums[v]);
  }
#pragma GCC unroll 8
  for (int v = 0; v < kVectors; ++v) {
    const Vec total = load(totals, v) + sums[v];
    v == kVectors - 1 ? Store(totals + v * kLanes, total, last) : Store(totals + v * kLanes, total);
  }
}

template <int kVectors = 8>
void Correlate(const float* x, const float* weights, Index terms, float* sums, Index count) {
  constexpr Index kWidth = kVectors * kLanes;
  for (; count >= kWidth; x += kWidth, sums += kWidth, count -= kWidth) {
    CorrelateVectors<kVectors>(x, weights, terms, sums, Whole{});
  }
  if (count > kWidth - kLanes) return CorrelateVectors<kVectors>(x, weights, terms, sums, int(count - kWidth + kLanes));
  if constexpr (kVectors > 1) Correlate<kVectors - 1>(x, weights, terms, sums, count);
}

}  // namespace
}  // namespace jax_xsmm
