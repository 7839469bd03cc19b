// Any convolution, as products over each of its phases. They read the image where it lies, or else gathered patches.
#pragma once

#include "layers/conv/methods.h"
#include "layers/conv/tiles.h"

namespace jax_xsmm {

// The kernel's rows for a phase, as panels for each group. They are the sweep's own, if it has any.
class PhaseWeights {
 public:
  // Calls body(first row of the panels, first place in the window, rows of the kernel) for all of the depth.
  using Runs = FunctionRef<void(FunctionRef<void(Index, Index, Index)>)>;

  PhaseWeights(const Backend& backend, Team& team, const Sweep& sweep, Format format, Index depth, Runs runs);

  Operand operator[](Index group) const {
    return given_.data ? given_ : Operand::Panels(buffer_.pointer() + group * panels_ * panel_stride_, panel_stride_);
  }

 private:
  const Operand given_;
  const Index panel_stride_, panels_;
  const Scratch buffer_;
};

// One of the parts of the batch, each of which has sums of its own.
struct GradientPart {
  Pointer dz;
  Index index, parts;
  Matrix sums;
};

struct PhaseMethod {
  void (*convolve)(const Backend&, Team&, const Sweep&, const WindowPhase&, const ConvOutput&);
  void (*convolve_tiles)(const Backend&, Team&, const Sweep&, const WindowPhase&, TileList, const ConvOutput&);
  void (*add_gradient)(const Backend&, Team&, const Sweep&, const WindowPhase&, const GradientPart&);
};

extern const PhaseMethod kGathered, kInPlace;

// Direct sums for only these tiles. A tile's bits do not depend on which others are listed.
void ConvolveTiles(const Backend& backend, Team& team, const Sweep& sweep, TileList list, const ConvOutput& output);

bool ConvolvesInPlace(const Backend& backend, const Sweep& sweep, const WindowPhase& phase);
bool AddsGradientInPlace(const Backend& backend, const Sweep& sweep, const WindowPhase& phase,
                         const GradientPart& part);

}  // namespace jax_xsmm
