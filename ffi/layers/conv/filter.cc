// A filter on one channel, with neighbouring pixels in the lanes. Each line of the window is a plain correlation, or
// one for each remainder of the stride.
#include <algorithm>
#include <cstdlib>

#include "layers/conv/methods.h"

namespace jax_xsmm {
namespace {

// A phase's taps are held in the order that the correlations read them: by line, by remainder, and as the image runs.
class Filter {
 public:
  Filter(const Backend& backend, const Sweep& sweep, const WindowPhase& phase)
      : backend_(backend),
        sweep_(sweep),
        phase_(phase),
        per_remainder_(CeilDiv(phase.width.taps, phase.width.stride)) {}

  Index size() const { return phase_.depth.taps * phase_.height.taps * phase_.width.stride * per_remainder_; }
  Index pieces() const { return CeilDiv(phase_.pixels(), kLongestPiece); }

  // Calls body(index among the held taps, place in the window).
  void ForEachTap(FunctionRef<void(Index, Index)> body) const {
    const Comb& width = phase_.width;
    for (Index d = 0; d < phase_.depth.taps; ++d) {
      for (Index h = 0; h < phase_.height.taps; ++h) {
        for (Index w = 0; w < width.taps; ++w) body(Held(d, h, w), phase_.Place(d, h, InImageOrder(w)));
      }
    }
  }

  void ForEachLine(Index piece, FunctionRef<void(const Line&)> body) const {
    phase_.ForEachLine(piece * kLongestPiece, std::min(phase_.pixels(), (piece + 1) * kLongestPiece), body);
  }

  // Calls body(inputs, first held tap, taps) for the correlations that add up to a line.
  void ForEachRun(const Line& line, FunctionRef<void(const float*, Index, Index)> body) const {
    const Comb& width = phase_.width;
    const Comb::Segment &deep = phase_.depth.SegmentOf(line.depth), &high = phase_.height.SegmentOf(line.height);
    const Index stride = width.stride, length = sweep_.geometry.axes[2].input;
    const Index start = width.Input(line.first, InImageOrder(0)), reach = (line.count - 1) * stride;
    // Taps at which all of the outputs meet padding are left out.
    const Index first_tap = std::max<Index>(-start - reach, 0), end_tap = std::min(width.taps, length - start);
    const Index longest = std::min(kLongestCorrelation, per_remainder_) + line.count;
    const Scratch padded(longest * stride + kPanel), remainder((stride > 1) * longest);
    for (Index d = deep.first_tap; d < deep.end_tap; ++d) {
      for (Index h = high.first_tap; h < high.end_tap; ++h) {
        const Pointer x = sweep_.x + (phase_.Input(line, d, h, InImageOrder(0)) - start);
        for (Index first = first_tap, end; first < end_tap; first = end) {
          end = std::min(end_tap, RoundUp(first + 1, kLongestCorrelation * stride));
          Pad(x, length, start + first, reach + end - first, padded.as());
          for (Index tap = first; tap < std::min(end, first + stride); ++tap) {
            const Index taps = CeilDiv(end - tap, stride);
            for (Index i = 0; i < line.count + taps - 1 && stride > 1; ++i) {
              remainder.as()[i] = padded.as()[tap - first + i * stride];
            }
            body(stride > 1 ? remainder.as() : padded.as(), Held(d, h, tap), taps);
          }
        }
      }
    }
  }

 private:
  Index InImageOrder(Index tap) const { return phase_.width.tap_stride > 0 ? tap : phase_.width.taps - 1 - tap; }
  Index Held(Index d, Index h, Index w) const {
    const Index stride = phase_.width.stride;
    return ((d * phase_.height.taps + h) * stride + w % stride) * per_remainder_ + w / stride;
  }

  // Pixels of a line, from one that may lie before it.
  void Pad(Pointer x, Index length, Index first, Index count, float* to) const {
    const Index begin = std::clamp<Index>(-first, 0, count), end = std::clamp(length - first, begin, count);
    std::fill_n(to, begin, 0);
    if (begin < end) Round(backend_, sweep_.compute, {x + (first + begin)}, to + begin, 1, end - begin);
    std::fill(to + end, to + count, 0);
  }

  const Backend& backend_;
  const Sweep& sweep_;
  const WindowPhase& phase_;
  const Index per_remainder_;
};

void Convolve(const Backend& backend, Team& team, const Sweep& sweep, const ConvOutput& output) {
  const Scratch kernel(sweep.geometry.places() + kPanel);
  Round(backend, sweep.compute, {sweep.kernel}, kernel.as(), 1, sweep.geometry.places());
  WindowPhases(sweep.geometry).ForEach([&](const WindowPhase& phase) {
    const Filter filter(backend, sweep, phase);
    const Scratch weights(filter.size());
    filter.ForEachTap([&](Index held, Index place) { weights.as()[held] = kernel.as()[place]; });
    team.For(filter.pieces(), [&](Index piece) {
      filter.ForEachLine(piece, [&](const Line& line) {
        float sums[kLongestPiece];
        std::fill_n(sums, line.count, 0);
        filter.ForEachRun(line, [&](const float* x, Index held, Index taps) {
          backend.windows.correlate(x, weights.as() + held, taps, sums, line.count);
        });
        SumBlock block{{{sums}, 1}, 0, 0, line.count, 1};
        if (phase.width.output_step > 1)
          return output.Finish(backend, block, phase.Output(line), phase.width.output_step);
        output.Apply(backend, block, phase.Output(line));
        backend.convert(block.sums, output.At(phase.Output(line)), 1, line.count);
      });
    });
  });
}

// The same correlations, with the outputs as the weights.
void KernelGradient(const Backend& backend, Team& team, const Sweep& sweep, Pointer dz, Pointer dkernel) {
  const Index parts = std::clamp<Index>(sweep.geometry.outputs() / kLongestPiece, 1, team.size());
  const Index rounds = Rounds(sweep.geometry.outputs(), parts), shares = parts * rounds;
  const GradientSum total(dkernel, sweep.geometry.places(), 1, parts);
  const WindowPhases phases(sweep.geometry);
  team.For(parts, [&](Index part) {
    total.AddRounds(backend, part, rounds, [&](Index round, Matrix sums) {
      std::fill_n(sums.origin.as<float>(), sweep.geometry.places(), 0);
      phases.ForEach([&](const WindowPhase& phase) {
        const Filter filter(backend, sweep, phase);
        const Scratch held_sums(filter.size());
        std::fill_n(held_sums.as(), filter.size(), 0);
        const Index share = part * rounds + round;
        for (Index piece = filter.pieces() * share / shares; piece < filter.pieces() * (share + 1) / shares; ++piece) {
          filter.ForEachLine(piece, [&](const Line& line) {
            float outputs[kLongestPiece + kPanel];
            const Index step = phase.width.output_step;
            Round(backend, sweep.compute, {dz + phase.Output(line), step}, outputs, step > 1 ? line.count : 1,
                  step > 1 ? 1 : line.count);
            filter.ForEachRun(line, [&](const float* x, Index held, Index taps) {
              backend.windows.correlate(x, outputs, line.count, held_sums.as() + held, taps);
            });
          });
        }
        filter.ForEachTap([&](Index held, Index place) { sums.origin.as<float>()[place] += held_sums.as()[held]; });
      });
    });
  });
  total.Finish(backend, team);
}

}  // namespace

bool SuitsFilter(const Sweep& sweep) {
  const Axis& width = sweep.geometry.axes[2];
  if (sweep.groups != 1 || std::abs(width.dilation) != 1 || width.stride > kLongestStride) return false;
  const Index least_outputs = width.window >= kLeastGatheredTaps ? kPanel / 2 : 2 * kPanel;
  return width.window >= 2 * width.stride * width.input_dilation &&
         width.output >= least_outputs * width.input_dilation;
}

constinit const Method kFilter = {Convolve, KernelGradient};

}  // namespace jax_xsmm
