#include <algorithm>

#include "gemm/blocking.h"
#include "layers/conv/methods.h"
#include "layers/windows/slide.h"

namespace jax_xsmm {
namespace {

constexpr Index kPiecesPerRound = 512;

// A long window is summed in blocks, to limit rounding. Its sums must be float32.
void WeighInBlocks(const Backend& backend, Window window) {
  const Matrix sums{window.to, window.to_stride};
  const Tap* const end = window.taps + window.count;
  const Scratch block(window.pixels * window.channels);
  window.count = std::min(window.count, kLongSum);
  backend.windows.weigh(window);
  window.to = block.pointer(), window.to_stride = window.channels;
  while ((window.taps += window.count) != end) {
    window.count = std::min<Index>(end - window.taps, kLongSum);
    backend.windows.weigh(window);
    backend.combine(BinaryOp::kAdd, sums, 1, {window.to, window.to_stride}, 1, window.pixels, window.channels);
  }
}

void Convolve(const Backend& backend, Team& team, const Sweep& sweep, const ConvOutput& output) {
  const Index channels = sweep.groups, places = sweep.geometry.places();
  const Scratch weights(places * channels + kPanel);
  Round(backend, sweep.compute, {sweep.kernel, channels}, weights.as(), places, channels);
  const Slide slide(sweep.geometry, channels, sweep.x, output.y, team.size());
  const bool in_place = output.y.type == Type::kF32 || (output.epilogue.IsEmpty() && places <= kLongSum);
  team.For(slide.pieces(), [&](Index piece) {
    const Scratch buffer(!in_place * slide.longest() * channels);
    slide.Run(piece, [&](Window& window, Index pixel) {
      const Index step = window.to_stride / channels;
      const Matrix sums = in_place ? output.At(pixel, step) : Matrix{buffer.pointer(), channels};
      window.rounds = sweep.compute == Type::kBf16, window.weights = weights.as();
      window.to = sums.origin, window.to_stride = sums.stride;
      places > kLongSum ? WeighInBlocks(backend, window) : backend.windows.weigh(window);
      output.Finish(backend, {sums, 0, 0, window.pixels, channels}, pixel, step);
    });
  });
}

void KernelGradient(const Backend& backend, Team& team, const Sweep& sweep, Pointer dz, Pointer dkernel) {
  const Index channels = sweep.groups, places = sweep.geometry.places();
  const Slide slide(sweep.geometry, channels, sweep.x, dz, team.size());
  const Index parts = std::clamp<Index>(slide.pieces(), 1, team.size());
  const GradientSum total(dkernel, places, channels, parts);
  const bool in_place = dz.type == Type::kF32 && sweep.compute == Type::kF32;
  const Index rounds = 1 + slide.pieces() / (parts * kPiecesPerRound), shares = parts * rounds;
  team.For(parts, [&](Index part) {
    // Each piece is summed apart, which loses less to rounding.
    const Scratch sums(places * channels), buffer(!in_place * (slide.longest() * channels + kPanel));
    total.AddRounds(backend, part, rounds, [&](Index round, Matrix round_sums) {
      std::fill_n(round_sums.origin.as<float>(), places * channels, 0);
      const Index share = part * rounds + round;
      for (Index piece = slide.pieces() * share / shares; piece < slide.pieces() * (share + 1) / shares; ++piece) {
        std::fill_n(sums.as(), places * channels, 0);
        slide.Run(piece, [&](Window& window, Index) {
          window.rounds = sweep.compute == Type::kBf16, window.weights = sums.as();
          if (!in_place) {
            Round(backend, sweep.compute, {window.to, window.to_stride}, buffer.as(), window.pixels, channels);
            window.to = buffer.pointer(), window.to_stride = channels;
          }
          backend.windows.weight_gradient(window);
        });
        backend.combine(BinaryOp::kAdd, round_sums, 1, {sums.pointer()}, 1, 1, places * channels);
      }
    });
  });
  total.Finish(backend, team);
}

}  // namespace

constinit const Method kDepthwise = {Convolve, KernelGradient};

}  // namespace jax_xsmm
