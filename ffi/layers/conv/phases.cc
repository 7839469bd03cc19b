#include "layers/conv/phases.h"

#include <algorithm>

namespace jax_xsmm {

PhaseWeights::PhaseWeights(const Backend& backend, Team& team, const Sweep& sweep, Format format, Index depth,
                           Runs runs)
    : given_(sweep.panels),
      panel_stride_((depth / ElementsPerWord(format) | 1) * kPanel * ElementsPerWord(format)),
      panels_(given_.data ? 0 : CeilDiv(sweep.outputs, kPanel)),
      buffer_(sweep.groups * panels_ * panel_stride_, format == Format::kBf16Pairs ? Type::kBf16 : Type::kF32) {
  const Index pieces = CeilDiv(panels_ * kPanel, kWeightColumns);
  team.For(sweep.groups * pieces, [&](Index task) {
    const Index group = task / pieces, column = task % pieces * kWeightColumns;
    runs([&](Index row, Index place, Index count) {
      const Operand from = sweep.KernelAt(place, group).From(column, 0);
      const Pointer to = (*this)[group].From(column, row).data;
      backend.pack({from.data, std::min(kWeightColumns, sweep.outputs - column), count, from.outer_stride,
                    from.depth_stride, format, true, to.as<char>(), panel_stride_ * SizeOf(to.type)});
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
      small ? PartsWithSums(std::clamp<Index>(sweep.geometry.outputs() / kLeastPartPixels, 1, team.size()),
                            rows * columns)
            : 1;
  const GradientSum total(dkernel, rows, columns, parts);
  const WindowPhases phases(sweep.geometry);
  // bfloat16 rounds more than that anyway, and its parts must be large enough to pair their images.
  const Index rounds = sweep.compute == Type::kF32 ? Rounds(sweep.geometry.outputs(), parts) : 1;
  team.Split(parts, [&](Index part, Team& share) {
    total.AddRounds(backend, part, rounds, [&](Index round, Matrix sums) {
      std::fill_n(sums.origin.as<float>(), rows * columns, 0);
      const GradientPart own{dz, part * rounds + round, parts * rounds, sums};
      phases.ForEach([&](const WindowPhase& phase) {
        (AddsGradientInPlace(backend, sweep, phase, own) ? kInPlace : kGathered)
            .add_gradient(backend, share, sweep, phase, own);
      });
    });
  });
  total.Finish(backend, team);
}

}  // namespace

void ConvolveTiles(const Backend& backend, Team& team, const Sweep& sweep, TileList list, const ConvOutput& output) {
  WindowPhases(sweep.geometry).ForEach([&](const WindowPhase& phase) {
    // In a narrower image, too few outputs of a tile have the same taps.
    const bool in_place = ConvolvesInPlace(backend, sweep, phase) && phase.width.outputs >= 2 * kTileSide;
    (in_place ? kInPlace : kGathered).convolve_tiles(backend, team, sweep, phase, list, output);
  });
}

constinit const Method kByPhases = {Convolve, KernelGradient};

}  // namespace jax_xsmm
