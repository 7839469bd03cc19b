#include "kernels/simd/avx512.h"
// The kernels are written over the vectors above.
#include "kernels/table.h"

namespace jax_xsmm::isa {
extern constinit const InstructionSet avx512 = {
    .name = "avx512", .needs = kVectorFeatures, .vectors = &kVectorKernels, .dots = kDots};
}
