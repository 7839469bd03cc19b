// Depthwise convolution. Several neighbouring outputs stay in registers, and each pixel that is loaded serves every tap
// of a run that reads it.
#pragma once

#include "kernels/finish.h"
#include "kernels/sliding.h"

namespace jax_xsmm {
namespace {

// Pixels lie a power of two apart in many layers, and then soon push each other out of the first cache. So a block is
// as wide as a cache line, if the registers allow.
constexpr int kDepthwiseVectors = kLanes < kPanel ? 2 : 1, kDepthwisePixels = kLanes < kPanel ? 6 : 8;

// Calls body(taps, step) with those of the run.
[[gnu::always_inline]] inline void WithShapeOf(const TapRun& run, auto body) {
  if (run.step == 1) {
    run.taps == 3   ? body(Count<3>{}, Count<1>{})
    : run.taps == 2 ? body(Count<2>{}, Count<1>{})
                    : body(Count<1>{}, Count<1>{});
  } else {
    run.taps == 3 ? body(Count<3>{}, Count<2>{}) : body(Count<2>{}, Count<2>{});
  }
}

// Cuts a line into blocks of even length.
inline void WeighInBlocks(const DepthwiseLine& line, void (*weigh)(const DepthwiseLine&, Index, Index, Index)) {
  for (Index blocks = CeilDiv(line.pixels, kDepthwisePixels), first = 0; blocks; --blocks) {
    const Index pixels = CeilDiv(line.pixels - first, blocks);
    weigh(line, first, pixels, first * line.channels);
    first += pixels;
  }
}

// Adds one vector of a run's pixels to every output that reads it.
template <int kStep, int kTaps, int kPixels, int kVectors>
[[gnu::always_inline]] inline void AddColumn(Vec (&sums)[kPixels][kVectors], int v, int column, Vec x,
                                             const Vec (&weights)[kTaps]) {
#pragma GCC unroll 3
  for (int tap = 0; tap < kTaps; ++tap) {
    const int pixel = (column - tap) / kStep;
    if (column < tap || (column - tap) % kStep || pixel >= kPixels) continue;
    sums[pixel][v] = AddProduct(sums[pixel][v], x, weights[tap]);
  }
}

template <int kTaps, int kStep, int kPixels, int kVectors>
[[gnu::always_inline]] inline void AddRun(const TapRun& run, Index weights_stride, Index first, Index channel,
                                          auto load, auto lanes, Vec (&sums)[kPixels][kVectors]) {
#pragma GCC unroll 2
  for (int v = 0; v < kVectors; ++v, channel += kLanes) {
    const void* const* pixels = run.pixels + first * kStep;
    const float* own = run.weights + channel;
    asm volatile("" : "+r"(pixels), "+r"(own));  // Or GCC loads what all kinds of run share beforehand, and spills it.
    Vec weights[kTaps];
#pragma GCC unroll 3
    for (int tap = 0; tap < kTaps; ++tap) weights[tap] = LoadFloats(own + tap * weights_stride, lanes);
#pragma GCC unroll 32
    for (int column = 0; column < (kPixels - 1) * kStep + kTaps; ++column) {
      AddColumn<kStep>(sums, v, column, load({const_cast<void*>(pixels[column])}, channel, lanes), weights);
    }
  }
}

template <int kPixels, class Load>
[[gnu::noinline, gnu::flatten]] void WeighPixels(const DepthwiseLine& line, Index first, Index pixels, Index done) {
  if constexpr (kPixels > 1) {
    if (pixels < kPixels) return WeighPixels<kPixels - 1, Load>(line, first, pixels, done);
  }
  constexpr Index kWidth = kDepthwiseVectors * kLanes;
  const Index weights_stride = line.weights_stride;
  const Matrix to = line.to.From(first, 0);
  const TapRun *const runs = line.runs, *const end = runs + line.count;
  Fetcher fetch({line.upcoming[0].After(done), line.upcoming[1].After(done)}, kPixels * Min(kWidth, line.channels));
  const auto block = [&]<int kVectors>(Index channel, Count<kVectors>, auto lanes) __attribute__((always_inline)) {
    fetch();
    Vec sums[kPixels][kVectors] = {};
    for (const TapRun* run = runs; run != end; ++run) {
      WithShapeOf(*run, [&]<int kTaps, int kStep>(Count<kTaps>, Count<kStep>) __attribute__((always_inline)) {
        AddRun<kTaps, kStep>(*run, weights_stride, first, channel, Load{}, lanes, sums);
      });
    }
    if (line.finish) Finish(*line.finish, sums, first, channel, lanes);
#pragma GCC unroll 8
    for (int i = 0; i < kPixels; ++i) {
#pragma GCC unroll 2
      for (int v = 0; v < kVectors; ++v)
        Store(to.origin.as<float>() + i * to.stride + channel + v * kLanes, sums[i][v], lanes);
    }
  };
  Index channel = 0;
  for (; channel + kWidth <= line.channels; channel += kWidth) block(channel, Count<kDepthwiseVectors>{}, Whole{});
  ForEachVector(line.channels - channel, [&](Index rest, auto lanes) { block(channel + rest, Count<1>{}, lanes); });
}

void Weigh(const DepthwiseLine& line) {
  WeighInBlocks(line, line.type == Type::kBf16 ? WeighPixels<kDepthwisePixels, Loader<uint16_t>>
                      : line.rounds            ? WeighPixels<kDepthwisePixels, Loader<float, true>>
                                               : WeighPixels<kDepthwisePixels, Loader<float>>);
}

}  // namespace
}  // namespace jax_xsmm
