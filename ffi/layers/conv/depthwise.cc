#include <algorithm>
#include <cstdlib>
#include <utility>

#include "gemm/blocking.h"
#include "layers/conv/methods.h"
#include "layers/windows/slide.h"

namespace jax_xsmm {
namespace {

constexpr Index kPiecesPerRound = 512;

// The taps of some outputs of a line, as runs for the kernel.
class Runs {
 public:
  Runs(const Sweep& sweep, const float* weights, const Scratch& zeros, Index longest)
      : sweep_(sweep),
        weights_(weights),
        zeros_(zeros.as<void>()),
        runs_(std::min(sweep.geometry.places(), kMostDepthwiseTaps) * sizeof(TapRun), Type::kU8),
        pixels_(std::min(sweep.geometry.places(), kMostDepthwiseTaps) * (longest + 1) * sizeof(void*), Type::kU8) {}

  // Calls body(runs, their count) once for a short window, and else for each of the parts that are summed apart.
  void ForEachPart(const WindowPhase& phase, const Line& line, auto body) const {
    const Comb& width = phase.width;
    const Comb::Segment &deep = phase.depth.SegmentOf(line.depth), &high = phase.height.SegmentOf(line.height);
    const Index channels = sweep_.groups, length = sweep_.geometry.axes[2].input,
                bytes = channels * SizeOf(sweep_.x.type);
    const bool shares = std::abs(width.tap_stride) == 1 && width.stride <= TapRun::kLongestStep;
    TapRun* const runs = runs_.as<TapRun>();
    const void** pixels = pixels_.as<const void*>();
    Index count = 0, all_taps = 0;
    for (Index d = deep.first_tap; d < deep.end_tap; ++d) {
      for (Index h = high.first_tap; h < high.end_tap; ++h) {
        const Index origin = phase.Input(line, d, h, 0) - width.Input(line.first, 0);
        const char* const x = (sweep_.x + origin * channels).as<char>();
        for (Index done = 0, taps; done < width.taps; done += taps) {
          const Index left = width.taps - done, w = width.tap_stride < 0 ? left - 1 : done;
          taps = shares ? CeilDiv(left, CeilDiv(left, TapRun::kMostTaps)) : 1;
          const Index start = width.Input(line.first, w), step = taps > 1 ? width.stride : 1;
          if (start >= length || start + (line.count - 1) * width.stride + taps <= 0) continue;
          if (all_taps + taps > kMostDepthwiseTaps) {
            body(runs, count);
            count = all_taps = 0, pixels = pixels_.as<const void*>();
          }
          runs[count++] = {pixels, taps, step, weights_ + phase.Place(d, h, w) * channels};
          const Index columns = (line.count - 1) * step + taps, pitch = width.stride / step;
          Index begin = 0, end = columns;
          while (begin < end && start + begin * pitch < 0) pixels[begin++] = zeros_;
          while (begin < end && start + (end - 1) * pitch >= length) pixels[--end] = zeros_;
          for (Index i = begin; i < end; ++i) pixels[i] = x + (start + i * pitch) * bytes;
          pixels += columns;
          all_taps += taps;
        }
      }
    }
    body(runs, count);
  }

 private:
  const Sweep& sweep_;
  const float* const weights_;
  const void* const zeros_;
  const Scratch runs_, pixels_;
};

void Convolve(const Backend& backend, Team& team, const Sweep& sweep, const ConvOutput& output) {
  const Index channels = sweep.groups, places = sweep.geometry.places();
  const bool rounds = sweep.compute == Type::kBf16, is_long = places > kMostDepthwiseTaps;
  const Scratch rounded((rounds || sweep.kernel.type != Type::kF32) * (places * channels + kPanel)), zeros(channels);
  if (rounded.pointer()) Round(backend, sweep.compute, {sweep.kernel, channels}, rounded.as(), places, channels);
  std::fill_n(zeros.as(), channels, 0);
  const Slide slide(sweep.geometry, channels, sweep.x, output.y, team.size());
  const Index longest = std::min(slide.longest(), kLongestLine);
  const EpilogueParts parts = is_long ? EpilogueParts{{}, output.epilogue} : InParts(output.epilogue);
  const Epilogue& early = parts.in_registers;
  const ConvOutput late{output.y, channels, parts.afterwards};
  team.For(slide.pieces(), [&](Index piece) {
    const Runs runs(sweep, rounded.pointer() ? rounded.as() : sweep.kernel.as<float>(), zeros, longest);
    const Scratch buffer((output.y.type != Type::kF32) * longest * channels), part(is_long * longest * channels);
    slide.ForEachLine(piece, [&](const WindowPhase& phase, const Line& whole, const Upcoming(&upcoming)[2]) {
      const Comb& width = phase.width;
      Line line = whole;
      for (const Index most = EvenPiece(whole.count, longest); line.first < whole.first + whole.count;
           line.first += most) {
        line.count = std::min(most, whole.first + whole.count - line.first);
        const Index pixel = phase.Output(line), done = (line.first - whole.first) * channels;
        const Matrix sums = buffer.pointer() ? Matrix{buffer.pointer(), channels} : output.At(pixel, width.output_step);
        const Epilogue steps = early.From(pixel, 0, width.output_step);
        bool is_first = true;
        runs.ForEachPart(phase, line, [&](const TapRun* own, Index count) {
          const Matrix to = is_first ? sums : Matrix{part.pointer(), channels};
          backend.windows.weigh({.runs = own,
                                 .count = count,
                                 .pixels = line.count,
                                 .channels = channels,
                                 .weights_stride = (width.tap_stride < 0 ? -1 : 1) * width.place_step * channels,
                                 .type = sweep.x.type,
                                 .rounds = rounds,
                                 .to = to,
                                 .finish = steps.IsEmpty() ? nullptr : &steps,
                                 .upcoming = {upcoming[0].After(done), upcoming[1].After(done)}});
          if (!std::exchange(is_first, false)) backend.combine(BinaryOp::kAdd, sums, 1, to, 1, line.count, channels);
        });
        late.Finish(backend, {sums, 0, 0, line.count, channels}, pixel, width.output_step);
      }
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
