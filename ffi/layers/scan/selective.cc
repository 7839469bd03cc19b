// Threads take parts of one example's channels, a block of channels and a span of steps at a time. The backward pass
// first notes the state that each span starts from, and then takes each span again while it is in cache.
#include <algorithm>
#include <numeric>

#include "base/scratch.h"
#include "layers/scan/scan.h"

namespace jax_xsmm {
namespace {

constexpr Index kSpan = 32;
constexpr Index kMostBlocks = 32;  // Of a part, which bounds the states that it notes.

Index PartsOf(const SelectiveScan& scan, const Team& team) {
  const Index blocks = CeilDiv(scan.channels, kScanBlock),
              even = team.size() / std::gcd(scan.examples, Index(team.size()));
  return std::min(blocks, RoundUp(CeilDiv(blocks, kMostBlocks), even));
}

// Its tables are [blocks, states, kScanBlock], with zeros for the channels that are not there.
class Part {
 public:
  Part(const SelectiveScan& scan, Index task, Index parts)
      : scan_(scan),
        example_(task / parts),
        first_(BlockAt(task % parts, parts)),
        blocks_(BlockAt(task % parts + 1, parts) - first_) {}

  Index table() const { return blocks_ * block(); }
  Index block() const { return scan_.states * kScanBlock; }
  Index blocks() const { return blocks_; }

  void Read(Pointer array, float* to) const {
    std::fill_n(to, table(), 0.f);
    if (array) ForEachElement([&](Index own, Index place) { to[own] = array.as<float>()[place]; });
  }
  void Write(const float* from, Pointer array) const {
    if (array) ForEachElement([&](Index own, Index place) { array.as<float>()[place] = from[own]; });
  }

  Matrix Steps(Pointer array, Index width, Index step, Index column = 0) const {
    return StepsOf(array, example_, scan_.steps, width, scan_.reverse, step, column);
  }
  Matrix Channels(Pointer array, Index step, Index index) const {
    return Steps(array, scan_.channels, step, (first_ + index) * kScanBlock);
  }

  SelectiveSteps Span(Index step, Index index, const float* a, float* state) const {
    return {std::min(kSpan, scan_.steps - step),
            std::min(kScanBlock, scan_.channels - (first_ + index) * kScanBlock),
            scan_.states,
            Channels(scan_.delta, step, index),
            Channels(scan_.drive, step, index),
            Steps(scan_.b, scan_.states, step),
            Steps(scan_.c, scan_.states, step),
            Steps(scan_.resets, 1, step),
            a + index * block(),
            state + index * block()};
  }

 private:
  Index BlockAt(Index part, Index parts) const { return CeilDiv(scan_.channels, kScanBlock) * part / parts; }

  void ForEachElement(const auto& visit) const {
    const Index start = first_ * kScanBlock, count = std::min(blocks_ * kScanBlock, scan_.channels - start);
    for (Index i = 0; i < count; ++i) {
      for (Index n = 0; n < scan_.states; ++n) {
        visit(i / kScanBlock * block() + n * kScanBlock + i % kScanBlock,
              (example_ * scan_.channels + start + i) * scan_.states + n);
      }
    }
  }

  const SelectiveScan& scan_;
  const Index example_, first_, blocks_;
};

void PartBackward(const Backend& backend, const SelectiveScan& scan, const Part& part,
                  const SelectiveScanGradients& gradients) {
  const Index spans = CeilDiv(scan.steps, kSpan), table = part.table(), lanes = kSpan * part.block();
  const Scratch memory((3 + spans) * table + 4 * lanes);
  float *const a = memory.as(), *const da = a + table, *const dstate = da + table, *const db = dstate + table;
  float *const dc = db + lanes, *const decays = dc + lanes, *const carried = decays + lanes,
               *const starts = carried + lanes;
  part.Read(scan.a, a), part.Read({}, da), part.Read(gradients.dfinal, dstate);
  std::fill_n(db, 2 * lanes, 0.f);

  if (spans) part.Read(scan.initial, starts);
  for (Index span = 1; span < spans; ++span) {
    float* const state = starts + span * table;
    std::copy_n(state - table, table, state);
    for (Index index = 0; index < part.blocks(); ++index) {
      backend.scans.selective(part.Span((span - 1) * kSpan, index, a, state), {});
    }
  }
  for (Index span = spans - 1; span >= 0; --span) {
    const Index step = span * kSpan, steps = std::min(kSpan, scan.steps - step);
    for (Index index = 0; index < part.blocks(); ++index) {
      const auto channels = [&](Pointer array) { return part.Channels(array, step, index); };
      backend.scans.selective_backward(
          part.Span(step, index, a, starts + span * table),
          {channels(gradients.dy), channels(gradients.ddelta), channels(gradients.ddrive),
           dstate + index * part.block(), da + index * part.block(), db, dc, decays, carried});
    }
    if (gradients.db) backend.scans.sum_lanes(db, part.Steps(gradients.db, scan.states, step), steps, scan.states);
    if (gradients.dc) backend.scans.sum_lanes(dc, part.Steps(gradients.dc, scan.states, step), steps, scan.states);
  }
  part.Write(da, gradients.da), part.Write(dstate, gradients.dinitial);
}

}  // namespace

void SelectiveScanForward(const Backend& backend, Team& team, const SelectiveScan& scan, Pointer y, Pointer final) {
  const Index parts = PartsOf(scan, team);
  team.For(scan.examples * parts, [&](Index task) {
    const Part part(scan, task, parts);
    const Scratch memory(2 * part.table());
    float *const a = memory.as(), *const state = a + part.table();
    part.Read(scan.a, a), part.Read(scan.initial, state);
    for (Index step = 0; step < scan.steps; step += kSpan) {
      for (Index index = 0; index < part.blocks(); ++index) {
        backend.scans.selective(part.Span(step, index, a, state), part.Channels(y, step, index));
      }
    }
    part.Write(state, final);
  });
}

void SelectiveScanBackward(const Backend& backend, Team& team, const SelectiveScan& scan,
                           const SelectiveScanGradients& gradients) {
  // The gradients of b and c are sums over the channels. Each part after the first has its own.
  const Index parts = PartsOf(scan, team), size = scan.examples * scan.steps * scan.states;
  const Scratch others(2 * std::max<Index>(parts - 1, 0) * size);
  const auto share = [&](Pointer total, Index part, Index which) {
    return part && total ? others.pointer() + (2 * (part - 1) + which) * size : total;
  };
  team.For(scan.examples * parts, [&](Index task) {
    SelectiveScanGradients own = gradients;
    own.db = share(gradients.db, task % parts, 0), own.dc = share(gradients.dc, task % parts, 1);
    PartBackward(backend, scan, Part(scan, task, parts), own);
  });
  team.For(2, [&](Index which) {
    const Pointer total = which ? gradients.dc : gradients.db;
    if (total && !parts) std::fill_n(total.as<float>(), size, 0.f);
    for (Index part = 1; total && part < parts; ++part) {
      backend.combine(BinaryOp::kAdd, {total, size}, 1, {share(total, part, which), size}, 1, 1, size);
    }
  });
}

}  // namespace jax_xsmm
