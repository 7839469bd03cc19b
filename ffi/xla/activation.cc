#include "xla/handlers.h"

namespace jax_xsmm {

Activation ActivationOf(const Call& call, Index code, Index position) {
  constexpr size_t kConstants = sizeof(Activation::Constants) / sizeof(float);
  Activation activation{Activation::Code(code)};
  if (!call.backend().activations[code].has_constants) return activation;
  const std::span<const float> all = call.Floats("constants");
  Call::Require(all.size() >= kConstants * (position + 1), "constants", "has too few numbers");
  const std::span<const float> own = all.subspan(kConstants * position);
  activation.constants = {own[0], own[1], own[2], own[3], own[4], own[5]};
  return activation;
}

}  // namespace jax_xsmm
