#include "kernels/simd/neon.h"
// The kernels are written over the vectors above.
#include "kernels/dot.h"

namespace jax_xsmm {
namespace {

struct Bf16Product : F32Product {
  static Vec Add(Vec sums, Words a, Words b) {
    return vbfdotq_f32(sums, vreinterpretq_bf16_u32(a), vreinterpretq_bf16_u32(b));
  }
  template <int kLane>
  static Vec AddByLane(Vec sums, Words a, Words b) {
    asm("bfdot %0.4s, %1.8h, %2.2h[%c3]" : "+w"(sums) : "w"(b), "w"(a), "i"(kLane));
    return sums;
  }
};

constexpr DotKernel kDots[] = {
    DotKernelOf<Bf16Product>(DotKind::kBf16, Format::kBf16Pairs, Format::kBf16Pairs, kNeonBf16)};

}  // namespace

namespace isa {
extern constinit const InstructionSet neon_bf16 = {
    .name = "neon_bf16", .needs = kNeon | kNeonDot | kNeonBf16, .pays_with = kFastBf16, .dots = kDots};
}

}  // namespace jax_xsmm
