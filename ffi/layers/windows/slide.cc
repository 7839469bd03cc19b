#include "layers/windows/slide.h"

#include <algorithm>

#include "base/cpu.h"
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
      longest_(pieces_ ? CeilDiv(outputs_, pieces_) + 1 : 0),
      fetches_(threads > 1 || (inputs_ + outputs_) * channels * SizeOf(from.type) > L2Bytes()) {}

// A piece is the same share of every phase, which is the same part of the images. It fetches the next one's.
void Slide::ForEachLine(Index piece,
                        FunctionRef<void(const WindowPhase&, const Line&, const Upcoming (&)[2])> body) const {
  // A stride that is wider than the window leaves inputs unread.
  const double from_bytes = inputs_ <= places_ * outputs_ ? SizeOf(from_.type) * double(inputs_) / outputs_ : 0;
  const Upcoming from{uintptr_t(from_.data), fetches_ * from_bytes};
  const Upcoming to{uintptr_t(to_.data), fetches_ * double(SizeOf(to_.type))};
  Index done = double(piece + 1) / pieces_ * outputs_ * channels_;
  phases_.ForEach([&](const WindowPhase& phase) {
    // Short lines are not cut.
    const Index unit = phase.width.outputs * pieces_ <= phase.pixels() ? phase.width.outputs : 1;
    const Index units = phase.pixels() / unit, even = units / pieces_, spare = units % pieces_;
    const auto start = [&](Index index) { return unit * (even * index + Index(double(spare) * index / pieces_)); };
    phase.ForEachLine(start(piece), piece + 1 == pieces_ ? phase.pixels() : start(piece + 1), [&](const Line& line) {
      body(phase, line, {from.After(done), to.After(done)});
      done += line.count * channels_;
    });
  });
}

void Slide::Run(Index piece, FunctionRef<void(Window&, Index)> body) const {
  const Scratch buffer(places_ * sizeof(Tap), Type::kU8);
  Tap* const taps = buffer.as<Tap>();
  ForEachLine(piece, [&](const WindowPhase& phase, const Line& line, const Upcoming(&upcoming)[2]) {
    phase.ForEachSegment(line, taps, [&](const Line& segment, Index count) {
      const Index output = phase.Output(segment), done = (segment.first - line.first) * channels_;
      Window window{.taps = taps,
                    .count = count,
                    .pixels = segment.count,
                    .channels = channels_,
                    .from_stride = phase.width.stride * channels_,
                    .to_stride = phase.width.output_step * channels_,
                    .from = from_,
                    .to = to_ + output * channels_,
                    .upcoming = {upcoming[0].After(done), upcoming[1].After(done)}};
      body(window, output);
    });
  });
}

}  // namespace jax_xsmm
