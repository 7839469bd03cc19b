#include "kernels/simd/avx2.h"
// The kernels are written over the vectors above.
#include "kernels/table.h"

namespace jax_xsmm::isa {
extern constinit const InstructionSet avx2 = {
    .name = "avx2", .needs = kVectorFeatures, .vectors = &kVectorKernels, .dots = kDots};
}
