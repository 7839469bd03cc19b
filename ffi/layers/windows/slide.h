// The loop around the window kernels, which have channels in their lanes.
#pragma once

#include "base/team.h"
#include "layers/windows/geometry.h"

namespace jax_xsmm {

class Slide {
 public:
  Slide(const Geometry& geometry, Index channels, int threads);

  Index pieces() const { return pieces_; }
  // The most outputs that a segment has.
  Index longest() const { return longest_; }
  // Calls body(window, first output) for each segment of a piece. The window's arrays are left for it to fill in.
  void Run(Index piece, FunctionRef<void(Window&, Index)> body) const;

 private:
  const WindowPhases phases_;
  const Index channels_, places_, pieces_, longest_;
};

}  // namespace jax_xsmm
