#include "layers/windows/slide.h"

#include <algorithm>

#include "base/scratch.h"

namespace jax_xsmm {

constexpr Index kElementsPerPiece = 1 << 14;

Slide::Slide(const Geometry& geometry, Index channels, int threads)
    : phases_(geometry),
      channels_(channels),
      places_(geometry.places()),
      pieces_(
          std::min(geometry.outputs(), std::max<Index>(geometry.outputs() * channels / kElementsPerPiece, threads))),
      longest_(pieces_ ? CeilDiv(geometry.outputs(), pieces_) : 0) {}

// A piece is the same share of every phase, which is the same part of the images.
void Slide::Run(Index piece, FunctionRef<void(Window&, Index)> body) const {
  const Scratch buffer(places_ * sizeof(Tap), Type::kU8);
  Tap* const taps = buffer.as<Tap>();
  phases_.ForEach([&](const WindowPhase& phase) {
    const Index share = CeilDiv(phase.pixels(), pieces_);
    phase.ForEachLine(piece * share, std::min(phase.pixels(), (piece + 1) * share), [&](const Line& line) {
      phase.ForEachSegment(line, taps, [&](const Line& segment, Index count) {
        Window window{.taps = taps,
                      .count = count,
                      .pixels = segment.count,
                      .channels = channels_,
                      .from_stride = phase.width.stride * channels_,
                      .to_stride = phase.width.output_step * channels_};
        body(window, phase.Output(segment));
      });
    });
  });
}

}  // namespace jax_xsmm
