#include "layers/row_norm/row_norm.h"
#include "xla/handlers.h"

namespace jax_xsmm {
namespace {

constexpr double kWorkPerElement = 32;  // Multiply-adds that take as long as the passes over one element.

// The buffers and attributes that the two passes have in common.
struct RowNormCall {
  RowNormCall(Call& call, bool forward)
      : call(call),
        groups(call.Integer("channel_groups")),
        centred(call.Code("centred", 2)),
        activation(ActivationOf(call)),
        x(call.Operand("x", kFloats, {examples, outer, channels, inner})),
        residual(LikeX("residual", kOptional)),
        scale(call.Operand("scale", kFloat32, {channels}, kOptional)),
        bias(call.Operand("bias", kFloat32, {channels}, kOptional)) {
    Call::Require(groups > 0 && channels % groups == 0, "channel_groups", "must divide the channels");
    const Size fields(sizeof(RowStatistics) / sizeof(float));
    statistics = forward ? call.Result("statistics", kFloat32, {examples, groups, fields}, kOptional)
                         : call.Operand("statistics", kFloat32, {examples, groups, fields});
  }

  Array LikeX(std::string_view name, bool required = true) {
    return call.Operand(name, {x.type()}, {examples, outer, channels, inner}, required);
  }
  Array FullResult(std::string_view name, bool required = true) {
    return call.Result(name, {x.type()}, {examples, outer, channels, inner}, required);
  }

  void Run(FunctionRef<void(const RowNorm&, Index, Team&)> body) {
    call.ForEachGroup(kWorkPerElement * x.size(), [&](Index group, const Backend&, Team& team) {
      body({examples, outer, channels, inner, groups, centred, activation, x[group], residual[group],
            scale[group].as<float>(), bias[group].as<float>(), statistics[group].as<RowStatistics>()},
           group, team);
    });
  }

  Call& call;
  const Size examples, outer, channels, inner, groups;
  const bool centred;
  const Activation activation;
  const Array x, residual, scale, bias;
  Array statistics;
};

}  // namespace

void HandleRowNormForward(Call& call) {
  RowNormCall pass(call, true);
  const float epsilon = call.Float("epsilon");
  const Array y = pass.FullResult("y");
  pass.Run([&](const RowNorm& norm, Index group, Team& team) {
    RowNormForward(call.backend(), team, norm, epsilon, y[group]);
  });
}

void HandleRowNormBackward(Call& call) {
  RowNormCall pass(call, false);
  const Array dy = pass.LikeX("dy");
  const Array dx = pass.FullResult("dx", kOptional), dresidual = pass.FullResult("dresidual", kOptional);
  const Array dscale = call.Result("dscale", kFloat32, {pass.channels}, kOptional);
  const Array dbias = call.Result("dbias", kFloat32, {pass.channels}, kOptional);
  pass.Run([&](const RowNorm& norm, Index group, Team& team) {
    RowNormBackward(call.backend(), team, norm, {dy[group], dx[group], dresidual[group], dscale[group], dbias[group]});
  });
}

}  // namespace jax_xsmm
