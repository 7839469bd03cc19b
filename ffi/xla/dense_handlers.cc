#include <algorithm>
#include <cstring>

#include "gemm/blocking.h"
#include "gemm/compressed_kernel.h"
#include "layers/dense/members.h"
#include "xla/epilogue_buffers.h"

namespace jax_xsmm {
namespace {

// The kernel of a dense layer, which may also be transposed or compressed.
class DenseKernel {
 public:
  DenseKernel() = default;
  DenseKernel(Call& call, Index inputs, Index outputs, bool may_be_packed) : inputs_(inputs), outputs_(outputs) {
    if (!call.HasOperand("kernel_mask")) {
      transposed_ = call.HasOperand("transposed_kernel");
      whole_ = transposed_ ? KernelOperand(call, "transposed_kernel", outputs, inputs, 1, false)
                           : KernelOperand(call, "kernel", inputs, outputs, 1, may_be_packed);
      return;
    }
    const Size panels(std::max<Index>(CeilDiv(outputs, kPanel), 1)), rows(std::max<Index>(inputs, 1)), count;
    masks_ = call.Operand("kernel_mask", {Type::kU16}, {panels, rows});
    values_ = call.Operand("kernel_values", {Type::kU16}, {count});
  }

  bool IsPlain() const { return !masks_ && !whole_.IsPacked(); }
  bool IsShared() const { return whole_.IsShared(); }
  Operand Whole(Index group) const { return transposed_ ? whole_[group].Transposed() : whole_[group]; }

  void Use(Index group, const Backend& backend, Team& team, FunctionRef<void(const Operand&)> body) const {
    if (!masks_) return body(Whole(group));
    // The values end with one that the mask does not mark.
    body(CompressedKernel(backend, team, inputs_, outputs_, masks_[group].as<uint16_t>(), values_[group].as<uint16_t>(),
                          values_.size() - 1)
             .operand());
  }

 private:
  Index inputs_ = 0, outputs_ = 0;
  KernelOperand whole_;
  bool transposed_ = false;
  Array masks_, values_;
};

// The buffers and attributes that the two passes have in common.
struct DenseCall {
  DenseCall(Call& call, bool is_forward)
      : call(call),
        compute(ComputeType(call)),
        y(LikeY(is_forward ? "y" : "dy", is_forward, true, kFloats)),
        epilogue(call, is_forward, outputs, [&](auto... request) { return LikeY(request...); }) {}

  Array LikeY(std::string_view name, bool is_result, bool required, Types types) {
    return is_result ? call.Result(name, types, {rows, outputs}, required)
                     : call.Operand(name, types, {rows, outputs}, required);
  }

  // Calls alone(layer, group, team) for each group, or together(layer, group, members) for runs of tiny ones.
  void Run(int products, FunctionRef<void(const Dense&, Index, Team&)> alone,
           FunctionRef<void(const Dense&, Index, const Members&)> together) {
    const auto layer = [&](Index group, const Operand& weights) {
      return Dense{rows, inputs, outputs, compute, x[group], weights, epilogue[group]};
    };
    if (call.Neighbours() > 1 && !dx_so_far && kernel.IsPlain() && epilogue.JoinsGroups() &&
        IsTiny(rows, inputs, outputs)) {
      const Index in_cache = std::max<Index>(kMembersElements / ((rows + inputs) * outputs + rows * inputs), 1);
      return call.ForEachRun(products * MemberWork(rows, inputs, outputs), in_cache, [&](Index group, Index count) {
        together(layer(group, kernel.Whole(group)), group,
                 {count, x.IsShared(), kernel.IsShared(), epilogue.bias().IsShared(), epilogue.kept().IsShared(),
                  y.IsShared()});
      });
    }
    call.ForEachGroup(
        products * ProductWork(rows, outputs, inputs), [&](Index group, const Backend& backend, Team& team) {
          kernel.Use(group, backend, team, [&](const Operand& weights) { alone(layer(group, weights), group, team); });
        });
  }

  Call& call;
  const Type compute;
  const Size rows, inputs, outputs;
  const Array y;  // Or its gradient.
  const EpilogueBuffers epilogue;
  Array x, dx_so_far;
  DenseKernel kernel;
};

}  // namespace

void HandleDenseForward(Call& call) {
  DenseCall pass(call, true);
  pass.x = call.Operand("x", kFloats, {pass.rows, pass.inputs});
  pass.kernel = DenseKernel(call, pass.inputs, pass.outputs, true);
  pass.Run(
      1, [&](const Dense& dense, Index group, Team& team) { DenseForward(call.backend(), team, dense, pass.y[group]); },
      [&](const Dense& dense, Index group, const Members& members) {
        MembersForward(call.backend(), dense, members, pass.y[group]);
      });
}

void HandleDenseBackward(Call& call) {
  DenseCall pass(call, false);
  const Size &rows = pass.rows, &inputs = pass.inputs, &outputs = pass.outputs;
  pass.dx_so_far = call.Operand("dx_so_far", kFloat32, {rows, inputs}, kOptional);
  const Array& so_far = pass.dx_so_far;
  const Array dx = call.Result("dx", so_far ? kFloat32 : kFloats, {rows, inputs}, bool(so_far));
  const Array transposed = call.Result("dtransposed_kernel", kFloats, {outputs, inputs}, kOptional);
  const Array dkernel = transposed ? transposed : call.Result("dkernel", kFloats, {inputs, outputs}, kOptional);
  if (dkernel) pass.x = call.Operand("x", kFloats, {rows, inputs});
  if (dx) pass.kernel = DenseKernel(call, inputs, outputs, false);
  const auto gradients = [&](Index group) {
    return DenseGradients{pass.y[group],    dx[group],   dkernel[group], pass.epilogue.Gradients(group),
                          bool(transposed), bool(so_far)};
  };
  pass.Run(
      dx && dkernel ? 2 : 1,
      [&](const Dense& dense, Index group, Team& team) {
        if (so_far && so_far[group].data != dx[group].data)
          std::memcpy(dx[group].data, so_far[group].data, dx.size() * sizeof(float));
        DenseBackward(call.backend(), team, dense, gradients(group));
      },
      [&](const Dense& dense, Index group, const Members& members) {
        MembersBackward(call.backend(), dense, members, gradients(group));
      });
}

}  // namespace jax_xsmm
