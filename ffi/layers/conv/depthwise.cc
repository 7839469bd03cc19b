#include <algorithm>

#include "layers/conv/methods.h"
#include "layers/windows/slide.h"

namespace jax_xsmm {
namespace {

// Rows of floats as the product sees them. Up to kPanel elements after the last are written too.
void Round(const Backend& backend, Type compute, Matrix from, float* to, Index rows, Index columns) {
  const Format format = compute == Type::kF32 ? Format::kF32 : Format::kRoundedF32;
  backend.pack(
      {from.origin, rows, columns, from.stride, 1, format, false, reinterpret_cast<char*>(to), columns * kWordBytes});
}

void Convolve(const Backend& backend, Team& team, const Sweep& sweep, const ConvOutput& output) {
  const Index channels = sweep.groups, places = sweep.geometry.places();
  const Scratch weights(places * channels + kPanel);
  Round(backend, sweep.compute, {sweep.kernel, channels}, weights.as(), places, channels);
  const Slide slide(sweep.geometry, channels, sweep.x, output.y, team.size());
  const bool in_place = output.y.type == Type::kF32 || (!output.bias && output.activation == Activation::kNone);
  team.For(slide.pieces(), [&](Index piece) {
    const Scratch buffer(!in_place * slide.longest() * channels);
    slide.Run(piece, [&](Window& window, Index pixel) {
      const Index step = window.to_stride / channels;
      const Matrix sums = in_place ? output.At(pixel, step) : Matrix{buffer.pointer(), channels};
      window.rounds = sweep.compute == Type::kBf16, window.weights = weights.as();
      window.to = sums.origin, window.to_stride = sums.stride;
      backend.windows.weigh(window);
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
  team.For(parts, [&](Index part) {
    // Each piece is summed apart, which loses less to rounding.
    const Scratch sums(places * channels), buffer(!in_place * (slide.longest() * channels + kPanel));
    total.Zero(part);
    for (Index piece = slide.pieces() * part / parts; piece < slide.pieces() * (part + 1) / parts; ++piece) {
      std::fill_n(sums.as(), places * channels, 0);
      slide.Run(piece, [&](Window& window, Index) {
        window.rounds = sweep.compute == Type::kBf16, window.weights = sums.as();
        if (!in_place) {
          Round(backend, sweep.compute, {window.to, window.to_stride}, buffer.as(), window.pixels, channels);
          window.to = buffer.pointer(), window.to_stride = channels;
        }
        backend.windows.weight_gradient(window);
      });
      backend.combine(BinaryOp::kAdd, total.Part(part), 1, {sums.pointer()}, 1, 1, places * channels);
    }
  });
  total.Finish(backend, team);
}

}  // namespace

constinit const Method kDepthwise = {Convolve, KernelGradient};

}  // namespace jax_xsmm
