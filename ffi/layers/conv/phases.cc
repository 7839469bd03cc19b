#include "layers/conv/phases.h"

#include <algorithm>

namespace jax_xsmm {

PhaseWeights::PhaseWeights(const Backend& backend, Team& team, const Sweep& sweep, Format format, Index depth,
                           Runs runs)
    : panel_stride_((depth / ElementsPerWord(format) | 1) * kPanel * ElementsPerWord(format)),
      panels_(CeilDiv(sweep.outputs, kPanel)),
      buffer_(sweep.groups * panels_ * panel_stride_, format == Format::kBf16Pairs ? Type::kBf16 : Type::kF32) {
  constexpr Index kColumns = 4 * kPanel;
  const Index pieces = CeilDiv(sweep.outputs, kColumns);
  team.For(sweep.groups * pieces, [&](Index task) {
    const Index group = task / pieces, column = task % pieces * kColumns;
    runs([&](Index row, Index place, Index count) {
      const Operand from = sweep.KernelAt(place, group).From(column, 0);
      const Pointer to = (*this)[group].From(column, row).data;
      backend.pack({from.data, std::min(kColumns, sweep.outputs - column), count, from.outer_stride, from.depth_stride,
                    format, true, to.as<char>(), panel_stride_ * SizeOf(to.type)});
    });
  });
}

namespace {

void Convolve(const Backend& backend, Team& team, const Sweep& sweep, const ConvOutput& output) {
  WindowPhases(sweep.geometry).ForEach([&](const WindowPhase& phase) {
    (ConvolvesInPlace(backend, sweep, phase) ? kInPlace : kGathered).convolve(backend, team, sweep, phase, output);
  });
}

// Each thread sums a gradient of its own while that fits its cache. Larger ones are shared out by the products.
void KernelGradient(const Backend& backend, Team& team, const Sweep& sweep, Pointer dz, Pointer dkernel) {
  const Index rows = sweep.geometry.places() * sweep.inputs, columns = sweep.groups * sweep.outputs;
  const bool small = rows * columns * kWordBytes <= L2Bytes();
  const Index parts =
      small ? PartsWithSums(std::clamp<Index>(sweep.geometry.outputs() / 64, 1, team.size()), rows * columns) : 1;
  const GradientSum total(dkernel, rows, columns, parts);
  const WindowPhases phases(sweep.geometry);
  team.Split(parts, [&](Index part, Team& share) {
    total.Zero(part);
    phases.ForEach([&](const WindowPhase& phase) {
      const GradientPart own{dz, part, parts, total.Part(part)};
      (AddsGradientInPlace(backend, sweep, phase, own) ? kInPlace : kGathered)
          .add_gradient(backend, share, sweep, phase, own);
    });
  });
  total.Finish(backend, team);
}

}  // namespace

constinit const Method kByPhases = {Convolve, KernelGradient};

}  // namespace jax_xsmm
