// Convolutions with channels in the lanes: depthwise ones, and those whose groups are no wider than a vector.
#include <algorithm>
#include <cstdlib>
#include <utility>

#include "gemm/blocking.h"
#include "layers/conv/methods.h"
#include "layers/windows/slide.h"

namespace jax_xsmm {
namespace {

constexpr Index kPiecesPerRound = 512;

// Of the rows of weights that the kernels read: one for each place and input of a group, with all the outputs.
Index WeightsStride(const Sweep& sweep) {
  return sweep.inputs == 1 ? sweep.groups : RoundUp(sweep.groups * sweep.outputs, kPanel) + kPanel;
}

// Groups are written in order, as each spills into the next.
void PackWeights(const Backend& backend, Team& team, const Sweep& sweep, float* to) {
  const Index places = sweep.geometry.places(), stride = WeightsStride(sweep);
  if (sweep.inputs == 1) return Round(backend, sweep.compute, {sweep.kernel, stride}, to, places, stride);
  team.For(places, [&](Index place) {
    for (Index group = 0; group < sweep.groups; ++group) {
      backend.pack({sweep.KernelAt(place, group).data, sweep.inputs, sweep.outputs, sweep.input_stride,
                    sweep.output_stride, sweep.compute == Type::kF32 ? Format::kF32 : Format::kRoundedF32, false,
                    reinterpret_cast<char*>(to + place * sweep.inputs * stride + group * sweep.outputs),
                    stride * kWordBytes});
    }
  });
}

// A longer window is summed in parts.
Index TapsPerPart(const Sweep& sweep) { return std::min(kMostDepthwiseTaps, kMostGroupTerms / sweep.inputs); }

// The taps of some outputs of a line, as runs for the kernel.
class Runs {
 public:
  Runs(const Sweep& sweep, const float* weights, const Scratch& zeros, Index longest)
      : sweep_(sweep),
        weights_(weights),
        zeros_(zeros.as<void>()),
        most_taps_(std::min(sweep.geometry.places(), TapsPerPart(sweep) + TapRun::kMostTaps)),
        runs_(most_taps_ * sizeof(TapRun), Type::kU8),
        pixels_(most_taps_ * (longest + 1) * sizeof(void*), Type::kU8) {}

  // Calls body(runs, their count) once for a short window, and else for each of the parts that are summed apart.
  void ForEachPart(const WindowPhase& phase, const Line& line, auto body) const {
    const Comb& width = phase.width;
    const Comb::Segment &deep = phase.depth.SegmentOf(line.depth), &high = phase.height.SegmentOf(line.height);
    const Index channels = sweep_.groups * sweep_.inputs, place_stride = sweep_.inputs * WeightsStride(sweep_);
    const Index length = sweep_.geometry.axes[2].input, bytes = channels * SizeOf(sweep_.x.type);
    const bool shares = std::abs(width.tap_stride) == 1 && width.stride <= TapRun::kLongestStep;
    TapRun* const runs = runs_.as<TapRun>();
    const void** pixels = pixels_.as<const void*>();
    Index count = 0, part_end = TapsPerPart(sweep_);
    for (Index d = deep.first_tap; d < deep.end_tap; ++d) {
      for (Index h = high.first_tap; h < high.end_tap; ++h) {
        const Index origin = phase.Input(line, d, h, 0) - width.Input(line.first, 0);
        const char* const x = (sweep_.x + origin * channels).as<char>();
        for (Index done = 0, taps; done < width.taps; done += taps) {
          const Index left = width.taps - done, w = width.tap_stride < 0 ? left - 1 : done;
          taps = shares ? CeilDiv(left, CeilDiv(left, TapRun::kMostTaps)) : 1;
          const Index start = width.Input(line.first, w), step = taps > 1 ? width.stride : 1;
          if (start >= length || start + (line.count - 1) * width.stride + taps <= 0) continue;
          // Parts end at fixed taps, so that the bits do not depend on where a line was cut.
          if (const Index tap = (d * phase.height.taps + h) * width.taps + done; tap >= part_end) {
            if (count) body(runs, count);
            count = 0, pixels = pixels_.as<const void*>(), part_end = RoundUp(tap + 1, TapsPerPart(sweep_));
          }
          runs[count++] = {pixels, taps, step, weights_ + phase.Place(d, h, w) * place_stride};
          const Index columns = (line.count - 1) * step + taps, pitch = width.stride / step;
          Index begin = 0, end = columns;
          while (begin < end && start + begin * pitch < 0) pixels[begin++] = zeros_;
          while (begin < end && start + (end - 1) * pitch >= length) pixels[--end] = zeros_;
          for (Index i = begin; i < end; ++i) pixels[i] = x + (start + i * pitch) * bytes;
          pixels += columns;
        }
      }
    }
    body(runs, count);
  }

 private:
  const Sweep& sweep_;
  const float* const weights_;
  const void* const zeros_;
  const Index most_taps_;  // Of a part, whose last run may overhang.
  const Scratch runs_, pixels_;
};

void Convolve(const Backend& backend, Team& team, const Sweep& sweep, const ConvOutput& output) {
  const Index group = sweep.inputs, channels = sweep.groups * group, places = sweep.geometry.places();
  const bool rounds = sweep.compute == Type::kBf16, is_long = places > TapsPerPart(sweep);
  const bool packs = group > 1 || rounds || sweep.kernel.type != Type::kF32;
  const Index stride = WeightsStride(sweep);
  const Scratch packed(packs * (places * group * stride + kPanel)), zeros(channels);
  if (packs) PackWeights(backend, team, sweep, packed.as());
  const auto weigh = group == 1 ? backend.windows.weigh : backend.windows.weigh_groups;
  std::fill_n(zeros.as(), channels, 0);
  const Slide slide(sweep.geometry, channels, sweep.x, output.y, team.size());
  const Index longest = std::min(slide.longest(), kLongestLine);
  const EpilogueParts parts = is_long ? EpilogueParts{{}, output.epilogue} : InParts(output.epilogue);
  const Epilogue& early = parts.in_registers;
  const ConvOutput late{output.y, channels, parts.afterwards};
  team.For(slide.pieces(), [&](Index piece) {
    const Runs runs(sweep, packs ? packed.as() : sweep.kernel.as<float>(), zeros, longest);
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
          weigh({.runs = own,
                 .count = count,
                 .pixels = line.count,
                 .channels = channels,
                 .group = group,
                 .weights_stride = (width.tap_stride < 0 ? -1 : 1) * width.place_step * group * stride,
                 .input_stride = stride,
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

// For each tap, the sum of the products of the pixels of sweep.x and of `to`, which is like the outputs.
void SumGradient(const Backend& backend, Team& team, const Sweep& sweep, Pointer to, Pointer dkernel) {
  const Index group = sweep.inputs, channels = sweep.groups * group, rows = sweep.geometry.places() * group;
  const auto add = group == 1 ? backend.windows.weight_gradient : backend.windows.group_gradient;
  const Slide slide(sweep.geometry, channels, sweep.x, to, team.size());
  const Index parts = std::clamp<Index>(slide.pieces(), 1, team.size());
  const GradientSum total(dkernel, rows, channels, parts);
  const bool in_place = to.type == Type::kF32 && sweep.compute == Type::kF32;
  const Index rounds = 1 + slide.pieces() / (parts * kPiecesPerRound), shares = parts * rounds;
  team.For(parts, [&](Index part) {
    // Each piece is summed apart, which loses less to rounding.
    const Scratch sums(rows * channels), buffer(!in_place * (slide.longest() * channels + kPanel));
    total.AddRounds(backend, part, rounds, [&](Index round, Matrix round_sums) {
      std::fill_n(round_sums.origin.as<float>(), rows * channels, 0);
      const Index share = part * rounds + round;
      for (Index piece = slide.pieces() * share / shares; piece < slide.pieces() * (share + 1) / shares; ++piece) {
        std::fill_n(sums.as(), rows * channels, 0);
        slide.Run(piece, [&](Window& window, Index) {
          window.rounds = sweep.compute == Type::kBf16, window.weights = sums.as(), window.group = group;
          if (!in_place) {
            Round(backend, sweep.compute, {window.to, window.to_stride}, buffer.as(), window.pixels, channels);
            window.to = buffer.pointer(), window.to_stride = channels;
          }
          add(window);
        });
        backend.combine(BinaryOp::kAdd, round_sums, 1, {sums.pointer()}, 1, 1, rows * channels);
      }
    });
  });
  total.Finish(backend, team);
}

void KernelGradient(const Backend& backend, Team& team, const Sweep& sweep, Pointer dz, Pointer dkernel) {
  if (sweep.inputs == 1) return SumGradient(backend, team, sweep, dz, dkernel);
  // A group that fills a panel suits the products, which keep their sums in registers for many lines.
  if (sweep.inputs == kPanel) return kByPhases.kernel_gradient(backend, team, sweep, dz, dkernel);
  // With x and dz exchanged, the pixel that is permuted is the one that all the taps share.
  SumGradient(backend, team, sweep.Adjoint(dz), sweep.x, dkernel);
}

}  // namespace

bool HasNarrowGroups(const Backend& backend, const Sweep& sweep) {
  return sweep.groups > 1 && sweep.inputs > 1 && sweep.inputs == sweep.outputs &&
         sweep.inputs <= backend.windows.widest_group;
}

constinit const Method kDepthwise = {Convolve, KernelGradient};

}  // namespace jax_xsmm
