#include <algorithm>

#include "xla/handlers.h"

namespace jax_xsmm {

KernelOperand::KernelOperand(Call& call, std::string_view name, Index depth, Index units, Index gates,
                             bool may_be_packed) {
  const std::string packed_name = "packed_" + std::string(name);
  packed_ = may_be_packed && call.HasOperand(packed_name);
  if (!packed_) {
    const Size rows(depth), columns(stride_ = gates * units);
    array_ = call.Operand(name, kFloats, {rows, columns});
    return;
  }
  const Size panels(gates * std::max<Index>(CeilDiv(units, kPanel), 1)), words, width;
  // Panels are read as they are, so float32 ones could not be rounded.
  array_ =
      call.Operand(packed_name, ComputeType(call) == Type::kF32 ? kFloats : Types{Type::kBf16}, {panels, words, width});
  const Index per_word = kWordBytes / SizeOf(array_.type());
  Call::Require(words == std::max<Index>(CeilDiv(depth, per_word), 1) && width == kPanel * per_word, packed_name,
                "does not have the shape of this kernel's panels");
  stride_ = words * width;
}

}  // namespace jax_xsmm
