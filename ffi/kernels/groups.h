// Convolution in groups so narrow that a vector holds one or more, which would leave a product's lanes empty.
// It slides like a depthwise one. For each i, a permutation spreads every group's input i over that group's lanes.
#pragma once

#include "kernels/depthwise.h"

namespace jax_xsmm {
namespace {

// Calls body(channel, lanes, the first lane of each lane's group) for each vector's worth of whole groups.
[[gnu::always_inline]] inline void ForEachVectorOfGroups(Index channels, Index group, auto body) {
  Words firsts{};
  for (int lane = 0, first = 0; lane < kLanes; firsts[lane++] = first) first += lane == first + group ? group : 0;
  const Index step = kLanes / group * group;
  for (Index channel = 0; channel < channels; channel += step)
    body(channel, int(Min(step, channels - channel)), firsts);
}

// The type is looked at for each load, since a load serves a whole group's multiply-adds.
inline Vec LoadPixel(Pointer pixel, Index channel, int lanes, bool rounds) {
  const Vec x = lanes == kLanes ? LoadFloats(pixel, channel, Whole{}) : LoadFloats(pixel, channel, lanes);
  return rounds && pixel.type == Type::kF32 ? Vec(RoundToUpperHalf(x) & 0xFFFF0000) : x;
}

inline void StorePixel(float* to, Vec x, int lanes) { lanes == kLanes ? Store(to, x) : Store(to, x, lanes); }

template <int kPixels>
[[gnu::noinline, gnu::flatten]] void WeighGroupsOfPixels(const DepthwiseLine& arguments, Index first, Index pixels,
                                                         Index done) {
  if constexpr (kPixels > 1) {
    if (pixels < kPixels) return WeighGroupsOfPixels<kPixels - 1>(arguments, first, pixels, done);
  }
  const DepthwiseLine line = arguments;  // A copy, which the stores cannot alias.
  Fetcher fetch({line.upcoming[0].After(done), line.upcoming[1].After(done)}, kPixels * Min(kLanes, line.channels));
  ForEachVectorOfGroups(
      line.channels, line.group, [&](Index channel, int lanes, Words firsts) __attribute__((always_inline)) {
        fetch();
        Vec sums[kPixels][1] = {};
        for (const TapRun* run = line.runs; run != line.runs + line.count; ++run) {
          WithShapeOf(*run, [&]<int kTaps, int kStep>(Count<kTaps>, Count<kStep>) __attribute__((always_inline)) {
            constexpr int kColumns = (kPixels - 1) * kStep + kTaps;
            Vec x[kColumns];
#pragma GCC unroll 32
            for (int column = 0; column < kColumns; ++column)
              x[column] = LoadPixel({const_cast<void*>(run->pixels[first * kStep + column]), line.type}, channel, lanes,
                                    line.rounds);
            const float* own = run->weights + channel;
            Words inputs = firsts;
#pragma GCC unroll 1
            for (Index input = 0; input < line.group; ++input, inputs += 1, own += line.input_stride) {
              Vec weights[kTaps];
#pragma GCC unroll 3
              for (int tap = 0; tap < kTaps; ++tap) weights[tap] = Load<Vec>(own + tap * line.weights_stride);
#pragma GCC unroll 32
              for (int column = 0; column < kColumns; ++column)
                AddColumn<kStep>(sums, 0, column, Permute(x[column], inputs), weights);
            }
          });
        }
        if (line.finish) Finish(*line.finish, sums, first, channel, lanes);
#pragma GCC unroll 8
        for (int i = 0; i < kPixels; ++i) StorePixel(line.to.Row(first + i).as<float>() + channel, sums[i][0], lanes);
      });
}

void WeighGroups(const DepthwiseLine& line) { WeighInBlocks(line, WeighGroupsOfPixels<kDepthwisePixels>); }

// `from` is dz here, and `to` is x: float32, and rounded already.
[[gnu::flatten]] void GroupGradient(const Window& arguments) {
  constexpr int kInputs = 4;  // At a time. Those past a group's end take any lane, and their sums are dropped.
  const Window w = arguments;
  Fetcher fetch(w.upcoming, w.pixels * Min(kLanes, w.channels));
  ForEachVectorOfGroups(
      w.channels, w.group, [&](Index channel, int lanes, Words firsts) __attribute__((always_inline)) {
        fetch();
        const auto add = [&]<int kTaps>(const Tap* taps, Count<kTaps>) __attribute__((always_inline)) {
          for (uint32_t input = 0; input < w.group; input += kInputs) {
            Vec sums[kInputs][kTaps] = {};
            for (Index pixel = 0; pixel < w.pixels; ++pixel) {
              const Vec x = LoadPixel({w.to.data, Type::kF32}, pixel * w.to_stride + channel, lanes, false);
              Vec dz[kTaps];
#pragma GCC unroll 3
              for (int tap = 0; tap < kTaps; ++tap)
                dz[tap] =
                    LoadPixel(w.from, taps[tap].pixel * w.channels + pixel * w.from_stride + channel, lanes, w.rounds);
#pragma GCC unroll 4
              for (uint32_t i = 0; i < kInputs; ++i) {
                const Vec spread = Permute(x, firsts + (input + i));
#pragma GCC unroll 3
                for (int tap = 0; tap < kTaps; ++tap) sums[i][tap] = AddProduct(sums[i][tap], spread, dz[tap]);
              }
            }
#pragma GCC unroll 4
            for (int i = 0; i < kInputs; ++i) {
              if (input + i == w.group) break;
#pragma GCC unroll 3
              for (int tap = 0; tap < kTaps; ++tap) {
                float* const total = w.weights + (taps[tap].place * w.group + input + i) * w.channels + channel;
                StorePixel(total, LoadPixel({total}, 0, lanes, false) + sums[i][tap], lanes);
              }
            }
          }
        };
        Index tap = 0;
        for (; tap + 3 <= w.count; tap += 3) add(w.taps + tap, Count<3>{});
        if (tap + 2 == w.count) add(w.taps + tap, Count<2>{});
        if (tap + 1 == w.count) add(w.taps + tap, Count<1>{});
      });
}

}  // namespace
}  // namespace jax_xsmm
