#include "layers/conv/conv.h"

#include <algorithm>
#include <cstring>

#include "gemm/blocking.h"
#include "layers/conv/methods.h"

namespace jax_xsmm {
namespace {

Sweep ForwardSweep(const Conv& conv) {
  const Index columns = conv.groups * conv.outputs;
  return {.geometry = conv.geometry,
          .groups = conv.groups,
          .inputs = conv.inputs,
          .outputs = conv.outputs,
          .compute = conv.compute,
          .x = conv.x,
          .kernel = conv.kernel,
          .place_stride = conv.inputs * columns,
          .group_stride = conv.outputs,
          .input_stride = columns,
          .output_stride = 1,
          .panels = conv.panels,
          .x_scale = conv.x_scale};
}

// With one channel and short lines, only the taps can fill the lanes.
bool HasOnlyTaps(const Sweep& sweep) {
  const Axis& width = sweep.geometry.axes[2];
  return sweep.groups == 1 && width.dilation == 1 && width.input_dilation == 1 && width.window >= kLeastGatheredTaps;
}

const Method& ChooseMethod(const Backend& backend, const Conv& conv, const Sweep& sweep,
                           std::initializer_list<Pointer> images) {
  if (sweep.x_scale) return kByPhases;
  if (sweep.inputs == 1 && sweep.outputs == 1)
    return SuitsFilter(sweep) ? kFilter : HasOnlyTaps(sweep) ? kByPhases : kDepthwise;
  if (HasNarrowGroups(backend, sweep)) return kDepthwise;
  if (ScatteringPays(sweep)) return kScattered;
  const bool float32 = std::all_of(images.begin(), images.end(), [](Pointer one) { return one.type == Type::kF32; });
  return !conv.exact && float32 && conv.compute == Type::kF32 && WinogradPays(sweep) ? kWinograd : kByPhases;
}

void Convolve(const Backend& backend, Team& team, const Conv& conv, const Sweep& sweep, const ConvOutput& output) {
  if (sweep.geometry.outputs() == 0 || output.channels == 0) return;
  ChooseMethod(backend, conv, sweep, {sweep.x, output.y}).convolve(backend, team, sweep, output);
}

void BackToSums(const Backend& backend, Team& team, const Conv& conv, const ConvGradients& gradients) {
  const Index pixels = conv.geometry.outputs(), channels = conv.groups * conv.outputs;
  const Index parts = std::clamp<Index>(pixels / kLeastPartPixels, 1, team.size()), share = CeilDiv(pixels, parts);
  const EpilogueSums sums(gradients.epilogue, channels, parts);
  if (sums.Part(0, 0, gradients.dy, {gradients.dz}).IsEmpty()) return;
  team.Split(parts, [&](Index part, Team& own) {
    const Index first = std::min(pixels, part * share);
    BackThroughEpilogue(backend, own, conv.epilogue.From(first, 0),
                        sums.Part(part, first, gradients.dy, Matrix{gradients.dz, channels}.From(first, 0)),
                        std::min(share, pixels - first), channels);
  });
  sums.Finish();
}

}  // namespace

bool Conv::MayHavePanels(Type type) const {
  const bool spread = std::ranges::any_of(geometry.axes, [](const Axis& axis) { return axis.input_dilation > 1; });
  return groups == 1 && !spread && type == compute && inputs % (kWordBytes / SizeOf(type)) == 0;
}

Sweep Sweep::Adjoint(Pointer dz) const {
  Sweep adjoint = *this;
  adjoint.geometry = geometry.Adjoint(), adjoint.x = dz, adjoint.panels = {}, adjoint.x_scale = nullptr;
  std::swap(adjoint.inputs, adjoint.outputs), std::swap(adjoint.input_stride, adjoint.output_stride);
  return adjoint;
}

void ConvOutput::Apply(const Backend& backend, SumBlock block, Index pixel, Index step, Index channel) const {
  ApplyEpilogue(backend, epilogue.From(pixel, channel, step), block);
}

void ConvOutput::Finish(const Backend& backend, SumBlock block, Index pixel, Index step, Index channel) const {
  Apply(backend, block, pixel, step, channel);
  const Matrix out = At(pixel, step).From(block.row, channel + block.column);
  if (out.origin.data != block.sums.origin.data) backend.convert(block.sums, out, block.rows, block.columns);
}

void Round(const Backend& backend, Type compute, Matrix from, float* to, Index rows, Index columns) {
  const Format format = compute == Type::kF32 ? Format::kF32 : Format::kRoundedF32;
  backend.pack(
      {from.origin, rows, columns, from.stride, 1, format, false, reinterpret_cast<char*>(to), columns * kWordBytes});
}

void ConvForward(const Backend& backend, Team& team, const Conv& conv, Pointer y) {
  Convolve(backend, team, conv, ForwardSweep(conv), {y, conv.groups * conv.outputs, conv.epilogue});
}

void ConvBackward(const Backend& backend, Team& team, const Conv& conv, const ConvGradients& gradients) {
  if (conv.outputs) BackToSums(backend, team, conv, gradients);
  const Pointer dz = gradients.dz ? gradients.dz : gradients.dy;
  if (gradients.dx)
    Convolve(backend, team, conv, ForwardSweep(conv).Adjoint(dz), {gradients.dx, conv.groups * conv.inputs});
  const Index weights = conv.geometry.places() * conv.inputs * conv.groups * conv.outputs;
  if (!gradients.dkernel || weights == 0) return;
  const Sweep sweep = ForwardSweep(conv);
  ChooseMethod(backend, conv, sweep, {conv.x, dz}).kernel_gradient(backend, team, sweep, dz, gradients.dkernel);
}

double ConvWork(const Conv& conv) {
  double taps = conv.geometry.places();
  for (const Axis& axis : conv.geometry.axes) taps /= std::min(axis.input_dilation, std::max<Index>(axis.window, 1));
  if (conv.inputs == 1 && conv.outputs == 1)
    return kLaneCost * (taps + kDepthwiseOutputCost) * conv.groups * conv.geometry.outputs();
  return conv.groups * ProductWork(conv.geometry.outputs(), conv.outputs, taps * conv.inputs);
}

}  // namespace jax_xsmm
