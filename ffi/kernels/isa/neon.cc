#include "kernels/simd/neon.h"
// The kernels are written over the vectors above.
#include "kernels/table.h"

namespace jax_xsmm::isa {
extern constinit const InstructionSet neon = {
    .name = "neon", .needs = kVectorFeatures, .vectors = &kVectorKernels, .dots = kDots};
}
