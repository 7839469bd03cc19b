// The targets. Exported programs call them, so each keeps its buffers, its attributes and their meaning for good.
// It may gain an optional buffer, since a program that lacks it means what it did.
#pragma once

#include "gemm/operand.h"
#include "xla/call.h"

namespace jax_xsmm {

void HandleDenseForward(Call& call);
void HandleDenseBackward(Call& call);
void HandleBrgemm(Call& call);
void HandleBatchStatistics(Call& call);
void HandleBatchNormalize(Call& call);
void HandleBatchGradientSums(Call& call);
void HandleBatchGradient(Call& call);
void HandleRowNormForward(Call& call);
void HandleRowNormBackward(Call& call);
void HandleAttentionForward(Call& call);
void HandleAttentionBackward(Call& call);
void HandleRecurrentForward(Call& call);
void HandleRecurrentTangent(Call& call);
void HandleRecurrentBackward(Call& call);
void HandleLinearScanForward(Call& call);
void HandleLinearScanBackward(Call& call);
void HandleSelectiveScanForward(Call& call);
void HandleSelectiveScanBackward(Call& call);
void HandleConvForward(Call& call);
void HandleConvBackward(Call& call);
void HandleConvChain(Call& call);
void HandleTranspose(Call& call);
void HandleMaxPool(Call& call);
void HandleMaxPoolGradient(Call& call);
void HandleSumPool(Call& call);
void HandleRandomBits(Call& call);

inline Type ComputeType(const Call& call) { return call.Code("compute", 2) ? Type::kBf16 : Type::kF32; }

// The attribute "constants" holds six numbers for each of a call's activations, if any of them has constants.
Activation ActivationOf(const Call& call, Index code, Index position);
inline Activation ActivationOf(const Call& call) {
  return ActivationOf(call, call.Code("activation", call.backend().activations.size), 0);
}

// A [depth, gates * units] kernel, as the plain operand `name` or, where that is allowed, as `packed_name`.
class KernelOperand {
 public:
  KernelOperand() = default;
  KernelOperand(Call& call, std::string_view name, Index depth, Index units, Index gates, bool may_be_packed);

  bool IsPacked() const { return packed_; }
  Type type() const { return array_.type(); }
  bool IsShared() const { return array_.IsShared(); }
  Operand operator[](Index group) const {
    return packed_ ? Operand::Panels(array_[group], stride_) : Operand::ByColumns({array_[group], stride_});
  }

 private:
  Array array_;
  Index stride_ = 0;
  bool packed_ = false;
};

}  // namespace jax_xsmm
