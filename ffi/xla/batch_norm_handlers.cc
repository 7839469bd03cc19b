#include "layers/batch_norm/batch_norm.h"
#include "xla/handlers.h"

namespace jax_xsmm {
namespace {

constexpr double kWorkPerElement = 24;  // Multiply-adds that take as long as streaming one element.

// The buffers that the four passes have in common.
class NormCall {
 public:
  explicit NormCall(Call& call) : call_(call), x_(Full("x", kFloats)) {}

  Array Full(std::string_view name, Types types, bool required = true) {
    return call_.Operand(name, types, {examples_, outer_, blocks_, inner_, channels_}, required);
  }
  Array LikeX(std::string_view name, bool required = true) { return Full(name, {x_.type()}, required); }
  Array FullResult(std::string_view name, bool required = true) {
    return call_.Result(name, {x_.type()}, {examples_, outer_, blocks_, inner_, channels_}, required);
  }
  Array PerChannel(std::string_view name, bool required = true) {
    return call_.Operand(name, kFloat32, {blocks_, channels_}, required);
  }
  Array PerChannelResult(std::string_view name, bool required = true) {
    return call_.Result(name, kFloat32, {blocks_, channels_}, required);
  }

  void TakeMask() { mask_ = Full("mask", {Type::kBool}, kOptional); }

  // What z is made of, and the signs of y, which only ReLU may have.
  void TakeNormalization(bool signs_are_result) {
    activation_ = ActivationOf(call_);
    mean_ = PerChannel("mean"), multiplier_ = PerChannel("multiplier"), bias_ = PerChannel("bias");
    residual_ = LikeX("residual", kOptional);
    if (activation_ != Activation::kRelu) return;
    const Size bytes(CeilDiv(shape().example_size(), 8));
    signs_ = signs_are_result ? call_.Result("signs", {Type::kU8}, {examples_, bytes}, kOptional)
                              : call_.Operand("signs", {Type::kU8}, {examples_, bytes}, kOptional);
  }

  void ForEachGroup(FunctionRef<void(Index, const Backend&, Team&, BatchNorm&)> body) {
    call_.ForEachGroup(kWorkPerElement * x_.size(), [&](Index group, const Backend& backend, Team& team) {
      BatchNorm norm{shape(), {}, signs_[group].as<uint8_t>()};
      norm.arrays.activation = activation_;
      norm.arrays.x = x_[group];
      norm.arrays.residual = residual_[group];
      norm.arrays.mask = mask_[group].as<uint8_t>();
      norm.arrays.mean = mean_[group].as<float>();
      norm.arrays.multiplier = multiplier_[group].as<float>();
      norm.arrays.bias = bias_[group].as<float>();
      body(group, backend, team, norm);
    });
  }

 private:
  NormShape shape() const { return {examples_, outer_, blocks_, inner_, channels_}; }

  Call& call_;
  const Size examples_, outer_, blocks_, inner_, channels_;
  const Array x_;
  Array mask_, mean_, multiplier_, bias_, residual_, signs_;
  Activation activation_ = Activation::kNone;
};

}  // namespace

void HandleBatchStatistics(Call& call) {
  NormCall pass(call);
  pass.TakeMask();
  const Array mean = pass.PerChannelResult("mean"), var = pass.PerChannelResult("var");
  const Array count = pass.PerChannelResult("count"), scaled_var = pass.PerChannelResult("scaled_var", kOptional);
  pass.ForEachGroup([&](Index group, const Backend& backend, Team& team, BatchNorm& norm) {
    BatchStatistics(
        backend, team, norm,
        {mean[group].as<float>(), var[group].as<float>(), count[group].as<float>(), scaled_var[group].as<float>()});
  });
}

void HandleBatchNormalize(Call& call) {
  NormCall pass(call);
  pass.TakeNormalization(true);
  const Array y = pass.FullResult("y");
  pass.ForEachGroup([&](Index group, const Backend& backend, Team& team, BatchNorm& norm) {
    norm.arrays.y = y[group];
    BatchNormalize(backend, team, norm);
  });
}

void HandleBatchGradientSums(Call& call) {
  NormCall pass(call);
  pass.TakeNormalization(false);
  const Array dy = pass.LikeX("dy");
  const Array plain = pass.PerChannelResult("plain"), weighted = pass.PerChannelResult("weighted");
  pass.ForEachGroup([&](Index group, const Backend& backend, Team& team, BatchNorm& norm) {
    norm.arrays.dy = dy[group];
    BatchGradientSums(backend, team, norm, plain[group].as<float>(), weighted[group].as<float>());
  });
}

void HandleBatchGradient(Call& call) {
  NormCall pass(call);
  pass.TakeNormalization(false);
  pass.TakeMask();
  const Array dy = pass.LikeX("dy", kOptional);
  const Array shift = pass.PerChannel("shift", kOptional), slope = pass.PerChannel("slope", bool(shift));
  const Array unit = pass.PerChannel("unit", kOptional);
  const Array dx = pass.FullResult("dx", kOptional), dresidual = pass.FullResult("dresidual", kOptional);
  pass.ForEachGroup([&](Index group, const Backend& backend, Team& team, BatchNorm& norm) {
    norm.arrays.dy = dy[group];
    norm.arrays.shift = shift[group].as<float>();
    norm.arrays.slope = slope[group].as<float>();
    norm.arrays.unit = unit[group].as<float>();
    norm.arrays.dx = dx[group];
    norm.arrays.dresidual = dresidual[group];
    BatchGradient(backend, team, norm);
  });
}

}  // namespace jax_xsmm
