#include "layers/windows/geometry.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

namespace jax_xsmm {
namespace {

Index FloorDiv(Index a, Index positive) { return a / positive - (a % positive < 0); }

Index OutputStep(const Axis& axis) { return axis.input_dilation / std::gcd(axis.stride, axis.input_dilation); }

}  // namespace

Geometry Geometry::Adjoint() const {
  Geometry adjoint{batch, {}};
  std::transform(axes, axes + kAxes, adjoint.axes, [](const Axis& a) {
    return Axis{a.output, a.input, a.window, a.input_dilation, -a.dilation, a.stride, -a.padding};
  });
  return adjoint;
}

Comb::Comb(const Axis& axis, Index first_output)
    : outputs(CeilDiv(axis.output - first_output, OutputStep(axis))),
      output_step(OutputStep(axis)),
      place_step(axis.input_dilation / std::gcd(axis.dilation, axis.input_dilation)),
      stride(axis.stride * output_step / axis.input_dilation),
      tap_stride(axis.dilation * place_step / axis.input_dilation),
      first_output_(first_output) {
  for (Index place = 0; place < std::min(axis.window, place_step); ++place) {
    const Index position = first_output * axis.stride + place * axis.dilation - axis.padding;
    if (position % axis.input_dilation) continue;
    first_place_ = place, origin_ = position / axis.input_dilation, taps = CeilDiv(axis.window - place, place_step);
  }
  for (Index index = 0; index < outputs; index = segments.back().end) {
    // How far the taps are from entering the input, and from leaving it, the way that they run.
    const Index start = Input(index, 0), last = axis.input - 1, step = std::abs(tap_stride);
    const Index enters = tap_stride > 0 ? -start : start - last, leaves = tap_stride > 0 ? last - start : start;
    const Index first = std::clamp<Index>(-FloorDiv(-enters, step), 0, taps);
    const Index end = std::clamp<Index>(FloorDiv(leaves, step) + 1, first, taps);
    Index count = 1;
    if (end - first == taps) count = taps ? (last - std::max(start, Input(index, taps - 1))) / stride + 1 : outputs;
    if (segments.empty() || segments.back().first_tap != first || segments.back().end_tap != end) {
      segments.push_back({index, index, first, end});
    }
    segments.back().end = std::min(outputs, index + count);
  }
}

const Comb::Segment& Comb::SegmentOf(Index index) const {
  return *std::partition_point(segments.begin(), segments.end(), [&](const Segment& one) { return one.end <= index; });
}

bool Geometry::IsPointwise() const {
  return places() == 1 && std::all_of(axes, axes + kAxes, [](const Axis& axis) {
           return axis.input == axis.output && axis.padding == 0 && axis.stride == axis.input_dilation;
         });
}

void WindowPhase::ForEachLine(Index first, Index end, FunctionRef<void(const Line&)> body) const {
  if (first >= end) return;
  const Index lines = first / width.outputs, planes = lines / height.outputs;
  Line line{planes / depth.outputs, planes % depth.outputs, lines % height.outputs, first % width.outputs, 0, 0};
  while (first + line.done < end) {
    line.count = std::min(width.outputs - line.first, end - first - line.done);
    body(line);
    line.done += line.count, line.first = 0;
    if (++line.height < height.outputs) continue;
    line.height = 0;
    if (++line.depth == depth.outputs) line.depth = 0, ++line.image;
  }
}

void WindowPhase::ForEachSegment(const Line& line, Tap* taps, FunctionRef<void(const Line&, Index)> body) const {
  const Comb::Segment &deep = depth.SegmentOf(line.depth), &high = height.SegmentOf(line.height);
  const Comb::Segment* wide = &width.SegmentOf(line.first);
  for (Line part = line; part.first < line.first + line.count; part.first += part.count, part.done += part.count) {
    part.count = std::min(wide->end, line.first + line.count) - part.first;
    Index count = 0;
    for (Index d = deep.first_tap; d < deep.end_tap; ++d) {
      for (Index h = high.first_tap; h < high.end_tap; ++h) {
        for (Index w = wide->first_tap; w < wide->end_tap; ++w) taps[count++] = {Input(part, d, h, w), Place(d, h, w)};
      }
    }
    body(part, count);
    ++wide;
  }
}

Index WindowPhase::Output(const Line& line) const {
  const Axis* const axes = geometry.axes;
  const Index plane = line.image * axes[0].output + depth.Output(line.depth);
  return (plane * axes[1].output + height.Output(line.height)) * axes[2].output + width.Output(line.first);
}

Index WindowPhase::Input(const Line& line, Index depth_tap, Index height_tap, Index width_tap) const {
  const Axis* const axes = geometry.axes;
  const Index plane = line.image * axes[0].input + depth.Input(line.depth, depth_tap);
  return (plane * axes[1].input + height.Input(line.height, height_tap)) * axes[2].input +
         width.Input(line.first, width_tap);
}

Index WindowPhase::Place(Index depth_tap, Index height_tap, Index width_tap) const {
  const Index row = depth.Place(depth_tap) * geometry.axes[1].window + height.Place(height_tap);
  return row * geometry.axes[2].window + width.Place(width_tap);
}

WindowPhases::WindowPhases(const Geometry& geometry) : geometry_(geometry) {
  for (int i = 0; i < kAxes && geometry.outputs(); ++i) {
    const Axis& axis = geometry.axes[i];
    for (Index first = 0; first < std::min(axis.output, OutputStep(axis)); ++first) combs_[i].emplace_back(axis, first);
  }
}

void WindowPhases::ForEach(FunctionRef<void(const WindowPhase&)> body) const {
  for (const Comb& depth : combs_[0]) {
    for (const Comb& height : combs_[1]) {
      for (const Comb& width : combs_[2]) body({geometry_, depth, height, width});
    }
  }
}

}  // namespace jax_xsmm
