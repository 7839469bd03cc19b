#include "layers/windows/slide.h"

#include <algorithm>

#include "base/scratch.h"

namespace jax_xsmm {

constexpr Index kElementsPerPiece = 1 << 14;  // Of the inputs or the outputs. Two pieces of both stay in cache.
constexpr Index kMostOutputs = 2048;          // Of a piece, over which the gradient of weights is one float32 sum.

Slide::Slide(const Geometry& geometry, Index channels, Pointer from, Pointer to, int threads)
    : phases_(geometry),
      from_(from),
      to_(to),
      channels_(channels),
      places_(geometry.places()),
      inputs_(geometry.inputs()),
      outputs_(geometry.outputs()),
      pieces_(std::min(outputs_, std::max<Index>({std::max(inputs_, outputs_) * channels / kElementsPerPiece,
                                                  CeilDiv(outputs_, kMostOutputs), threads}))),
      longest_(pieces_ ? CeilDiv(outputs_, pieces_) : 0) {}

// A piece is the same share of every phase, which is the same part of the images. It fetches the next one's.
void Slide::Run(Index piece, FunctionRef<void(Window&, Index)> body) const {
  const Scratch buffer(places_ * sizeof(Tap), Type::kU8);
  Tap* const taps = buffer.as<Tap>();
  double done = double(piece + 1) * longest_ * channels_;
  const auto upcoming = [&](Pointer array, double bytes) {
    return Upcoming{reinterpret_cast<uintptr_t>(array.data) + Index(done * bytes), bytes};
  };
  // A stride that is wider than the window leaves inputs unread.
  const double from_bytes = inputs_ <= places_ * outputs_ ? SizeOf(from_.type) * double(inputs_) / outputs_ : 0;
  phases_.ForEach([&](const WindowPhase& phase) {
    const Index share = CeilDiv(phase.pixels(), pieces_);
    phase.ForEachLine(piece * share, std::min(phase.pixels(), (piece + 1) * share), [&](const Line& line) {
      phase.ForEachSegment(line, taps, [&](const Line& segment, Index count) {
        const Index output = phase.Output(segment);
        Window window{.taps = taps,
                      .count = count,
                      .pixels = segment.count,
                      .channels = channels_,
                      .from_stride = phase.width.stride * channels_,
                      .to_stride = phase.width.output_step * channels_,
                      .from = from_,
                      .to = to_ + output * channels_,
                      .upcoming = {upcoming(from_, from_bytes), upcoming(to_, SizeOf(to_.type))}};
        body(window, output);
        done += segment.count * channels_;
      });
    });
  });
}

}  // namespace jax_xsmm
