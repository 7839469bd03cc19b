// The loop around the window kernels, which have channels in their lanes.
#pragma once

#include "base/team.h"
#include "layers/windows/geometry.h"

namespace jax_xsmm {

class Slide {
 public:
  Slide(const Geometry& geometry, Index channels, Pointer from, Pointer to, int threads);

  Index pieces() const { return pieces_; }
  // The most outputs that a segment has.
  Index longest() const { return longest_; }
  // Calls body(phase, line, upcoming memory) for each line of a piece.
  void ForEachLine(Index piece, FunctionRef<void(const WindowPhase&, const Line&, const Upcoming (&)[2])> body) const;
  // Calls body(window, first output) for each segment of a piece.
  void Run(Index piece, FunctionRef<void(Window&, Index)> body) const;

 private:
  const WindowPhases phases_;
  const Pointer from_, to_;
  const Index channels_, places_, inputs_, outputs_, pieces_, longest_;
  const bool fetches_;  // Not if all of it is likely to be in this core's cache.
};

}  // namespace jax_xsmm
