#include <algorithm>

#include "layers/conv/conv.h"
#include "layers/pool/pool.h"
#include "xla/epilogue_buffers.h"

namespace jax_xsmm {
namespace {

constexpr double kWorkPerTap = 8;  // Multiply-adds that take as long as a pool does to read one element.

// Images have one to three spatial axes. "geometry" holds, for each, its stride, dilation, input dilation and low
// padding. What the outputs read past the end of the input is padding too.
class WindowCall {
 public:
  explicit WindowCall(Call& call) : call_(call), numbers_(call.Integers("geometry")), axes_(numbers_.size() / 4) {
    const bool fits = axes_ >= 1 && axes_ <= kAxes && numbers_.size() % 4 == 0;
    Call::Require(fits, "geometry", "must hold four numbers for each axis");
  }

  Array In(std::string_view name, bool is_result, bool required = true, Types types = kFloats) {
    return Image(name, is_result, required, types, in_, in_channels);
  }
  Array Out(std::string_view name, bool is_result, bool required = true, Types types = kFloats) {
    return Image(name, is_result, required, types, out_, out_channels);
  }

  // Once the buffers have given the sizes.
  Geometry geometry() const {
    Geometry geometry{batch_, {}};
    for (int i = 0; i < axes_; ++i) {
      const auto own = numbers_.subspan(4 * i, 4);
      const bool steps = std::all_of(own.begin(), own.end() - 1, [](int64_t n) { return n >= 1 && n <= kLongestStep; });
      Call::Require(steps && own[3] >= -kWidestPadding && own[3] <= kWidestPadding, "geometry", "is out of range");
      Call::Require(window[i] >= 1, "the window", "is empty");
      geometry.axes[kAxes - axes_ + i] = {in_[i], out_[i], window[i], own[0], own[1], own[2], own[3]};
    }
    return geometry;
  }

  Size window[kAxes];
  const Size in_channels, out_channels;

 protected:
  Array Buffer(std::string_view name, bool is_result, bool required, Types types, Shape shape) {
    return is_result ? call_.Result(name, types, shape, required) : call_.Operand(name, types, shape, required);
  }

  Call& call_;
  const std::span<const int64_t> numbers_;
  const Index axes_;

 private:
  static constexpr int64_t kLongestStep = 1 << 20, kWidestPadding = int64_t{1} << 40;

  Array Image(std::string_view name, bool is_result, bool required, Types types, const Size (&sizes)[kAxes],
              const Size& channels) {
    if (axes_ == 1) return Buffer(name, is_result, required, types, {batch_, sizes[0], channels});
    if (axes_ == 2) return Buffer(name, is_result, required, types, {batch_, sizes[0], sizes[1], channels});
    return Buffer(name, is_result, required, types, {batch_, sizes[0], sizes[1], sizes[2], channels});
  }

  const Size batch_, in_[kAxes], out_[kAxes];
};

class ConvCall : public WindowCall {
 public:
  using WindowCall::WindowCall;

  EpilogueBuffers Epilogue(bool is_forward) {
    return {call_, is_forward, out_channels, [&](auto... request) { return Out(request...); }};
  }

  Array Kernel(std::string_view name, bool is_result, bool required = true) {
    if (axes_ == 1) return Buffer(name, is_result, required, kFloats, {window[0], inputs_, out_channels});
    if (axes_ == 2) return Buffer(name, is_result, required, kFloats, {window[0], window[1], inputs_, out_channels});
    return Buffer(name, is_result, required, kFloats, {window[0], window[1], window[2], inputs_, out_channels});
  }

  // Without its arrays. A call that wants only the epilogue's gradients has neither images of x nor a kernel.
  Conv Layer(bool has_kernel = true) {
    if (!has_kernel) std::fill_n(window, kAxes, Size(1));
    const Index groups = call_.Integer("feature_groups");
    Call::Require(
        groups >= 1 && out_channels % groups == 0 && in_channels % groups == 0 && in_channels / groups == inputs_,
        "feature_groups", "does not fit the channels");
    return {geometry(), groups, inputs_, out_channels / groups, ComputeType(call_), bool(call_.Code("exact", 2))};
  }

 private:
  const Size inputs_{};
};

// The attribute "window" has its size on each axis.
class PoolCall : public WindowCall {
 public:
  explicit PoolCall(Call& call) : WindowCall(call) {
    const std::span<const int64_t> sizes = call.Integers("window");
    const auto fits = [](int64_t size) { return size >= 1 && size <= kMostPlaces; };
    Call::Require(Index(sizes.size()) == axes_ && std::all_of(sizes.begin(), sizes.end(), fits), "window",
                  "is out of range");
    std::fill_n(window, kAxes, Size(1));
    std::transform(sizes.begin(), sizes.end(), window, [](int64_t size) { return Size(size); });
    Call::Require(fits(window[0] * window[1] * window[2]), "window", "has too many places");
  }

  Array Places(bool is_result, bool required) {
    return Out("places", is_result, required, {window[0] * window[1] * window[2] <= 0xFF ? Type::kU8 : Type::kU16});
  }

  // From x to y, or back through the adjoint.
  void Run(Array from, Array to, bool adjoint, FunctionRef<void(Index, Team&, const Pooling&)> body) {
    Call::Require(Index(in_channels) == out_channels, "the images", "differ in their channels");
    const Geometry forward = geometry();
    call_.ForEachGroup(kWorkPerTap * forward.outputs() * (forward.places() + 4.0) * in_channels,
                       [&](Index group, const Backend&, Team& team) {
                         body(group, team,
                              {adjoint ? forward.Adjoint() : forward, in_channels, from[group], to[group]});
                       });
  }

 private:
  static constexpr int64_t kMostPlaces = 0xFFFF;
};

}  // namespace

void HandleConvForward(Call& call) {
  ConvCall pass(call);
  const Array x = pass.In("x", false), kernel = pass.Kernel("kernel", false), y = pass.Out("y", true);
  const EpilogueBuffers epilogue = pass.Epilogue(true);
  const Conv layer = pass.Layer();
  KernelOperand panels;
  if (call.HasOperand("packed_kernel")) {
    panels = KernelOperand(call, "kernel", layer.geometry.places() * layer.inputs, layer.outputs, 1, true);
    Call::Require(layer.MayHavePanels(panels.type()), "packed_kernel", "does not suit this layer");
  }
  const Size batch(layer.geometry.batch);
  const Array x_scale = call.Operand("x_scale", kFloat32, {batch, pass.in_channels}, kOptional);
  const bool may_scale =
      layer.geometry.IsPointwise() && layer.groups == 1 && layer.compute == Type::kF32 && x.type() == Type::kF32;
  Call::Require(!x_scale || may_scale, "x_scale", "does not suit this layer");
  call.ForEachGroup(ConvWork(layer), [&](Index group, const Backend& backend, Team& team) {
    Conv conv = layer;
    conv.x_scale = x_scale[group].as<float>();
    if (panels.IsPacked()) conv.panels = panels[group];
    conv.x = x[group], conv.kernel = kernel[group], conv.epilogue = epilogue[group];
    ConvForward(backend, team, conv, y[group]);
  });
}

void HandleConvBackward(Call& call) {
  ConvCall pass(call);
  const Array dy = pass.Out("dy", false);
  const EpilogueBuffers epilogue = pass.Epilogue(false);
  const Array dx = pass.In("dx", true, kOptional), dkernel = pass.Kernel("dkernel", true, kOptional);
  const Array dz = epilogue.ChangesGradient() && (dx || dkernel) ? pass.Out("dz", true) : Array();
  const Array x = dkernel ? pass.In("x", false) : Array(), kernel = dx ? pass.Kernel("kernel", false) : Array();
  const Conv layer = pass.Layer(dx || dkernel);
  call.ForEachGroup((dx && dkernel ? 2 : 1) * ConvWork(layer), [&](Index group, const Backend& backend, Team& team) {
    Conv conv = layer;
    conv.x = x[group], conv.kernel = kernel[group], conv.epilogue = epilogue[group];
    ConvBackward(backend, team, conv, {dy[group], dz[group], dx[group], dkernel[group], epilogue.Gradients(group)});
  });
}

void HandleMaxPool(Call& call) {
  PoolCall pass(call);
  const Array x = pass.In("x", false), y = pass.Out("y", true), places = pass.Places(true, kOptional);
  pass.Run(x, y, false,
           [&](Index group, Team& team, const Pooling& pool) { MaxPool(call.backend(), team, pool, places[group]); });
}

void HandleMaxPoolGradient(Call& call) {
  PoolCall pass(call);
  const Array dy = pass.Out("dy", false), dx = pass.In("dx", true), places = pass.Places(false, true);
  pass.Run(dy, dx, true, [&](Index group, Team& team, const Pooling& pool) {
    MaxPoolGradient(call.backend(), team, pool, places[group]);
  });
}

// y from x, or its transpose: x from y.
void HandleSumPool(Call& call) {
  PoolCall pass(call);
  const bool adjoint = call.HasOperand("y");
  const Array x = pass.In("x", adjoint), y = pass.Out("y", !adjoint);
  const float factor = call.Float("factor");
  pass.Run(adjoint ? y : x, adjoint ? x : y, adjoint,
           [&](Index, Team& team, const Pooling& pool) { SumPool(call.backend(), team, pool, factor); });
}

}  // namespace jax_xsmm
