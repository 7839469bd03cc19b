#include <algorithm>
#include <optional>

#include "gemm/blocking.h"
#include "gemm/compressed_kernel.h"
#include "layers/dense/dense.h"
#include "xla/handlers.h"

namespace jax_xsmm {

namespace {

// The kernel of a dense layer, which may also be compressed.
class DenseKernel {
 public:
  DenseKernel(Call& call, Index inputs, Index outputs, bool may_be_packed) : inputs_(inputs), outputs_(outputs) {
    if (!call.HasOperand("kernel_mask")) {
      uncompressed_ = KernelOperand(call, "kernel", inputs, outputs, 1, may_be_packed);
      return;
    }
    const Size panels(std::max<Index>(CeilDiv(outputs, kPanel), 1)), rows(std::max<Index>(inputs, 1)), count;
    masks_ = call.Operand("kernel_mask", {Type::kU16}, {panels, rows});
    values_ = call.Operand("kernel_values", {Type::kU16}, {count});
  }

  void Use(Index group, const Backend& backend, Team& team, FunctionRef<void(const Operand&)> body) const {
    if (!masks_) return body(uncompressed_[group]);
    // The values end with one that the mask does not mark.
    body(CompressedKernel(backend, team, inputs_, outputs_, masks_[group].as<uint16_t>(), values_[group].as<uint16_t>(),
                          values_.size() - 1)
             .operand());
  }

 private:
  Index inputs_, outputs_;
  KernelOperand uncompressed_;
  Array masks_, values_;
};

}  // namespace

void HandleDenseForward(Call& call) {
  const Type compute = ComputeType(call);
  const Activation activation = ActivationOf(call);
  const Size rows, inputs, outputs;
  const Array x = call.Operand("x", kFloats, {rows, inputs});
  const Array y = call.Result("y", kFloats, {rows, outputs});
  const Array kept =
      activation == Activation::kNone ? Array() : call.Result("kept", kFloat32, {rows, outputs}, kOptional);
  const Array bias = call.Operand("bias", kFloat32, {outputs}, kOptional);
  const DenseKernel kernel(call, inputs, outputs, true);
  call.ForEachGroup(ProductWork(rows, outputs, inputs), [&](Index group, const Backend& backend, Team& team) {
    kernel.Use(group, backend, team, [&](const Operand& weights) {
      DenseForward(backend, team, {rows, inputs, outputs, compute, activation, x[group], weights, kept[group]},
                   bias[group].as<float>(), y[group]);
    });
  });
}

void HandleDenseBackward(Call& call) {
  const Type compute = ComputeType(call);
  const Activation activation = ActivationOf(call);
  const Size rows, inputs, outputs;
  const Array dy = call.Operand("dy", kFloats, {rows, outputs});
  const Array kept = activation == Activation::kNone ? Array() : call.Operand("kept", kFloats, {rows, outputs});
  const Array dx = call.Result("dx", kFloats, {rows, inputs}, kOptional);
  const Array dkernel = call.Result("dkernel", kFloats, {inputs, outputs}, kOptional);
  const Array dbias = call.Result("dbias", kFloat32, {outputs}, kOptional);
  const Array x = dkernel ? call.Operand("x", kFloats, {rows, inputs}) : Array();
  const auto kernel = dx ? std::optional(DenseKernel(call, inputs, outputs, false)) : std::nullopt;
  const double work = std::max(bool(dx) + bool(dkernel), 1) * ProductWork(rows, outputs, inputs);
  call.ForEachGroup(work, [&](Index group, const Backend& backend, Team& team) {
    const auto run = [&](const Operand& weights) {
      DenseBackward(backend, team, {rows, inputs, outputs, compute, activation, x[group], weights, kept[group]},
                    {dy[group], dx[group], dkernel[group], dbias[group]});
    };
    kernel ? kernel->Use(group, backend, team, run) : run({});
  });
}

}  // namespace jax_xsmm
