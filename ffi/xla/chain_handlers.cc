#include <algorithm>
#include <string>
#include <vector>

#include "layers/conv/chain.h"
#include "xla/handlers.h"

namespace jax_xsmm {
namespace {

constexpr double kWorkPerMovedElement = 16;
constexpr int64_t kLargestNumber = 1 << 20;
// The attribute "layers" holds, for each, its activation, its groups, and then for each of the two axes the size of
// its outputs, its stride, its dilation and its low padding.
constexpr size_t kNumbersPerLayer = 10;

Axis AxisOf(Index input, Index window, std::span<const int64_t> numbers) {
  const auto [least, most] = std::ranges::minmax(numbers.first(3));
  const bool fits = least >= 1 && std::max(most, numbers[3]) <= kLargestNumber && numbers[3] >= -kLargestNumber;
  Call::Require(fits && window >= 1, "layers", "is out of range");
  return {input, numbers[0], window, numbers[1], numbers[2], 1, numbers[3]};
}

}  // namespace

void HandleConvChain(Call& call) {
  const bool x_in_planes = call.Code("x_in_planes", 2), y_in_planes = call.Code("y_in_planes", 2);
  const std::span<const int64_t> numbers = call.Integers("layers");
  Call::Require(!numbers.empty() && numbers.size() % kNumbersPerLayer == 0, "layers", "must hold ten numbers for each");
  const Size batch;
  Size height, width, channels;
  const Array x = x_in_planes ? call.Operand("x", kFloat32, {batch, channels, height, width})
                              : call.Operand("x", kFloat32, {batch, height, width, channels});
  Call::Require(height > 0 && width > 0 && channels > 0, "x", "has empty images");

  struct Buffers {
    Array kernel, shift, scale, bias;
  };
  std::vector<Conv> layers;
  std::vector<Buffers> buffers;
  double work = 0;
  for (size_t index = 0; index < numbers.size() / kNumbersPerLayer; ++index) {
    const std::span<const int64_t> own = numbers.subspan(index * kNumbersPerLayer, kNumbersPerLayer);
    const std::string suffix = '_' + std::to_string(index);
    const Size rows, columns, inputs, outputs;
    const Array kernel = call.Operand("kernel" + suffix, kFloat32, {rows, columns, inputs, outputs});
    const auto per_channel = [&](const char* name) {
      return call.Operand(name + suffix, kFloat32, {outputs}, kOptional);
    };
    const Array scale = per_channel("scale");
    buffers.push_back({kernel, scale ? per_channel("shift") : Array(), scale, per_channel("bias")});
    const Index code = own[0], groups = own[1];
    Call::Require(code >= 0 && code < call.backend().activations.size, "layers", "holds an unknown activation");
    Call::Require(
        groups >= 1 && outputs > 0 && outputs % groups == 0 && channels % groups == 0 && channels / groups == inputs,
        "layers", "does not fit the channels");
    const Geometry geometry{batch, {{}, AxisOf(height, rows, own.subspan(2)), AxisOf(width, columns, own.subspan(6))}};
    layers.push_back({geometry, groups, inputs, outputs / groups, Type::kF32, true});
    layers.back().epilogue.activation = ActivationOf(call, code, index);
    height = Size(geometry.axes[1].output), width = Size(geometry.axes[2].output), channels = outputs;
    work += ConvWork(layers.back());
  }
  const std::string residual_name = "residual_" + std::to_string(layers.size() - 1);
  const Array residual =
      y_in_planes ? Array() : call.Operand(residual_name, kFloats, {batch, height, width, channels}, kOptional);
  const Array y = y_in_planes ? call.Result("y", kFloat32, {batch, channels, height, width})
                              : call.Result("y", kFloat32, {batch, height, width, channels});

  call.ForEachGroup(work, [&](Index group, const Backend& backend, Team& team) {
    std::vector<Conv> own = layers;
    for (size_t i = 0; i < own.size(); ++i) {
      Epilogue& steps = own[i].epilogue;
      own[i].kernel = buffers[i].kernel[group], steps.shift = buffers[i].shift[group].as<float>();
      steps.scale = buffers[i].scale[group].as<float>(), steps.bias = buffers[i].bias[group].as<float>();
    }
    own.front().x = x[group], own.back().epilogue.residual = {residual[group], channels};
    ChainForward(backend, team, {own, x_in_planes, y_in_planes}, y[group]);
  });
}

void HandleTranspose(Call& call) {
  const Size batch, rows, columns;
  const Array x = call.Operand("x", kFloat32, {batch, rows, columns}),
              y = call.Result("y", kFloat32, {batch, columns, rows});
  call.ForEachGroup(kWorkPerMovedElement * x.size(), [&](Index group, const Backend& backend, Team& team) {
    TransposeImages(backend, team, x[group], y[group], batch, rows, columns);
  });
}

}  // namespace jax_xsmm
