#include "kernels/simd/portable.h"
// The kernels are written over the vectors above.
#include "kernels/table.h"

namespace jax_xsmm::isa {
extern constinit const InstructionSet portable = {
    .name = "portable", .needs = kVectorFeatures, .vectors = &kVectorKernels, .dots = kDots};
}
