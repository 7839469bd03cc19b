// Which inputs each output of a sliding window reads. Images are [batch, depth, height, width, channels].
#pragma once

#include <algorithm>
#include <vector>

#include "base/function_ref.h"
#include "kernels/window.h"

namespace jax_xsmm {

struct Range {
  Index first = 0, end = 0;

  Index size() const { return end - first; }
  bool operator==(const Range&) const = default;
  Range Within(Range other) const { return {std::max(first, other.first), std::min(end, other.end)}; }
};

constexpr int kAxes = 3;

// Output o reads, at place w of the window, input (o * stride + w * dilation - padding) / input_dilation if that is a
// whole number and in range.
struct Axis {
  Index input = 1, output = 1, window = 1, stride = 1, dilation = 1, input_dilation = 1, padding = 0;
};

struct Geometry {
  Index batch;
  Axis axes[kAxes];

  Index inputs() const { return batch * axes[0].input * axes[1].input * axes[2].input; }
  Index outputs() const { return batch * axes[0].output * axes[1].output * axes[2].output; }
  Index places() const { return axes[0].window * axes[1].window * axes[2].window; }
  // Whether each output reads just the input of its own index.
  bool IsPointwise() const;
  // The one in which each input reads the outputs that read it, at the same places: that of the data gradient.
  Geometry Adjoint() const;
};

// Evenly spaced outputs of one axis that meet inputs at the same places of the window, which are their taps.
class Comb {
 public:
  // Neighbouring outputs whose taps from `first_tap` up to `end_tap` are in range.
  struct Segment {
    Index first, end, first_tap, end_tap;
  };

  Comb(const Axis& axis, Index first_output);

  Index Output(Index index) const { return first_output_ + index * output_step; }
  Index Place(Index tap) const { return first_place_ + tap * place_step; }
  Index Input(Index index, Index tap) const { return origin_ + index * stride + tap * tap_stride; }
  const Segment& SegmentOf(Index index) const;

  Index outputs, output_step, taps = 0, place_step, stride, tap_stride;
  std::vector<Segment> segments;

 private:
  Index first_output_, first_place_ = 0, origin_ = 0;
};

// Some of a phase's outputs that differ only along the last axis.
struct Line {
  Index image, depth, height, first, count;
  Index done;  // Outputs before it, in the range that was asked for.
};

// A comb on each axis: a window with no input dilation, so that no inserted zero is ever met.
struct WindowPhase {
  const Geometry& geometry;
  const Comb &depth, &height, &width;

  Index pixels() const { return geometry.batch * depth.outputs * height.outputs * width.outputs; }
  Index taps() const { return depth.taps * height.taps * width.taps; }
  bool IsWhole() const { return pixels() == geometry.outputs(); }

  void ForEachLine(Index first, Index end, FunctionRef<void(const Line&)> body) const;
  // Calls body(outputs, their taps) for each part of a line whose outputs have the same taps in range.
  void ForEachSegment(const Line& line, Tap* taps, FunctionRef<void(const Line&, Index)> body) const;

  // These count pixels, and places in the window. They are of the line's first output.
  Index Output(const Line& line) const;
  Index Input(const Line& line, Index depth_tap, Index height_tap, Index width_tap) const;
  Index Place(Index depth_tap, Index height_tap, Index width_tap) const;
};

class WindowPhases {
 public:
  explicit WindowPhases(const Geometry& geometry);

  void ForEach(FunctionRef<void(const WindowPhase&)> body) const;

 private:
  const Geometry geometry_;
  std::vector<Comb> combs_[kAxes];
};

}  // namespace jax_xsmm
