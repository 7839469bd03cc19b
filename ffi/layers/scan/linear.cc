// Threads take lines: strips of one example's columns. If those are too few, time is cut into spans as well. A span is
// then first summed up as a decay and a drive, which give the state that the next one starts from.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "base/scratch.h"
#include "layers/scan/scan.h"

namespace jax_xsmm {
namespace {

constexpr Index kWidestStrip = 2048, kNarrowestStrip = 64;  // Its state stays in the first cache.
constexpr Index kShortestSpan = 64;

struct Piece {
  Index example, column, width, first, steps;
};

class Sweep {
 public:
  // Gives a piece's arrays. `da` matters only if the piece is written.
  using Describe = FunctionRef<void(const Piece&, LinearSteps&)>;

  Sweep(const Backend& backend, Team& team, const LinearScan& scan, bool backward)
      : team_(team),
        scan_(scan),
        backward_(backward),
        kernel_(backward ? backend.scans.linear_backward : backend.scans.linear) {
    const Index threads = team.size(), even = threads / std::gcd(scan.examples, threads);
    const Index wanted = std::min(RoundUp(CeilDiv(scan.width, kWidestStrip), even), scan.width / kNarrowestStrip);
    strip_ = RoundUp(CeilDiv(scan.width, std::max<Index>(wanted, 1)), kScanBlock);
    strips_ = CeilDiv(scan.width, strip_), lines_ = scan.examples * strips_;
    // The first span is written while the others are summed up, and the last needs no summary.
    spans_ = threads / lines_ > 1 ? std::clamp<Index>(scan.steps / kShortestSpan, 1, threads / lines_ + 1) : 1;
  }

  // `initial`, `final` and `sums` are [examples, width]. The last gets a `da` that has no steps.
  void Run(const float* initial, float* final, float* sums, Describe describe) const {
    if (spans_ == 1) {
      team_.For(lines_, [&](Index line) {
        const Scratch memory(kParts * strip_);
        Begin(line, 0, initial, memory.as());
        Take(line, 0, memory.as(), true, describe);
        End(line, memory.as(), final, sums);
      });
      return;
    }
    const Scratch memory(lines_ * spans_ * kParts * strip_);
    const auto of = [&](Index line, Index span) { return memory.as() + (line * spans_ + span) * kParts * strip_; };
    team_.For(lines_ * (spans_ - 1), [&](Index task) {
      const Index line = task % lines_, span = task / lines_;
      Begin(line, span, initial, of(line, span));
      Take(line, span, of(line, span), span == 0, describe);
    });
    for (Index line = 0; line < lines_; ++line) {
      for (Index span = 1; span < spans_ - 1; ++span)
        Continue(line, span, of(line, span - 1), of(line, span), describe);
      for (Index span = spans_ - 1; span > 0; --span) {
        Begin(line, span, nullptr, of(line, span));
        std::copy_n(of(line, span - 1), strip_, of(line, span));
      }
    }
    team_.For(lines_ * (spans_ - 1), [&](Index task) {
      Take(task % lines_, 1 + task / lines_, of(task % lines_, 1 + task / lines_), true, describe);
    });
    for (Index line = 0; line < lines_; ++line) End(line, of(line, 0), final, sums);
  }

 private:
  enum Part { kState, kDecay, kSums, kParts };  // Of a span's memory.

  Piece PieceOf(Index line, Index span) const {
    const Index column = line % strips_ * strip_, first = scan_.steps * span / spans_;
    return {line / strips_, column, std::min(strip_, scan_.width - column), first,
            scan_.steps * (span + 1) / spans_ - first};
  }

  void Begin(Index line, Index span, const float* initial, float* memory) const {
    const Piece piece = PieceOf(line, span);
    std::fill_n(memory, kParts * strip_, 0.f);
    for (Index i = 0; i < strip_; i += 1 + scan_.pairs) memory[kDecay * strip_ + i] = 1;
    if (initial && span == 0) std::copy_n(initial + piece.example * scan_.width + piece.column, piece.width, memory);
  }

  void Take(Index line, Index span, float* memory, bool writes, Describe describe) const {
    const Piece piece = PieceOf(line, span);
    const bool reverse = scan_.reverse != backward_;
    const Matrix a = scan_.varies
                         ? StepsOf(scan_.a, piece.example, scan_.steps, scan_.width, reverse, piece.first, piece.column)
                         : Matrix{scan_.a + (piece.example * scan_.width + piece.column), 0};
    LinearSteps run{piece.steps, piece.width, scan_.pairs, scan_.clears, a, {}, {}, memory, nullptr};
    describe(piece, run);
    if (run.da && !scan_.varies) run.da = {{memory + kSums * strip_}, 0};
    if (!writes) run.h = run.da = {}, run.decay = memory + kDecay * strip_;
    kernel_(run);
  }

  // Turns a span's summary into the state that it ends with.
  void Continue(Index line, Index span, const float* before, float* memory, Describe describe) const {
    const float* const decay = memory + kDecay * strip_;
    const Index width = PieceOf(line, span).width;
    for (Index i = 0; i < width; ++i) {
      const float sign = i % 2 == backward_ ? -1 : 1;
      memory[i] += scan_.pairs ? decay[i & ~1] * before[i] + sign * decay[i | 1] * before[i ^ 1] : decay[i] * before[i];
    }
    // The decays' product may have overflowed though the state would not.
    if (!std::all_of(memory, memory + width, [](float x) { return std::isfinite(x); })) {
      std::copy_n(before, strip_, memory);
      Take(line, span, memory, false, describe);
    }
  }

  // From the memory of all of the line's spans.
  void End(Index line, const float* memory, float* final, float* sums) const {
    const Piece piece = PieceOf(line, 0);
    const Index place = piece.example * scan_.width + piece.column, stride = kParts * strip_;
    if (final) std::copy_n(memory + (spans_ - 1) * stride, piece.width, final + place);
    for (Index i = 0; sums && i < piece.width; ++i) {
      sums[place + i] = 0;
      for (Index span = 0; span < spans_; ++span) sums[place + i] += memory[span * stride + kSums * strip_ + i];
    }
  }

  Team& team_;
  const LinearScan& scan_;
  const bool backward_;
  void (*const kernel_)(const LinearSteps&);
  Index strip_, strips_, lines_, spans_;
};

}  // namespace

void LinearScanForward(const Backend& backend, Team& team, const LinearScan& scan, Pointer b, Pointer h) {
  if (scan.examples * scan.steps * scan.width == 0) return;
  Sweep(backend, team, scan, false).Run(scan.initial, nullptr, nullptr, [&](const Piece& piece, LinearSteps& run) {
    run.b = StepsOf(b, piece.example, scan.steps, scan.width, scan.reverse, piece.first, piece.column);
    run.h = StepsOf(h, piece.example, scan.steps, scan.width, scan.reverse, piece.first, piece.column);
  });
}

void LinearScanBackward(const Backend& backend, Team& team, const LinearScan& scan,
                        const LinearScanGradients& gradients) {
  float* const sums = scan.varies ? nullptr : gradients.da.as<float>();
  if (scan.examples * scan.steps * scan.width == 0) {
    for (float* zeros : {sums, gradients.dinitial}) std::fill_n(zeros, zeros ? scan.examples * scan.width : 0, 0.f);
    return;
  }
  Sweep(backend, team, scan, true).Run(nullptr, gradients.dinitial, sums, [&](const Piece& piece, LinearSteps& run) {
    const auto from = [&](Pointer array, Index step) {
      return StepsOf(array, piece.example, scan.steps, scan.width, !scan.reverse, step, piece.column);
    };
    const Index end = piece.first + piece.steps;
    const Pointer initial{const_cast<float*>(scan.initial)};
    run.b = from(gradients.dh, piece.first), run.h = from(gradients.db, piece.first);
    run.da = scan.varies ? from(gradients.da, piece.first) : Matrix{gradients.da};
    if (piece.steps > 1) run.began = from(gradients.h, piece.first + 1);
    run.last_began =
        end < scan.steps ? from(gradients.h, end).origin : initial + (piece.example * scan.width + piece.column);
  });
}

}  // namespace jax_xsmm
