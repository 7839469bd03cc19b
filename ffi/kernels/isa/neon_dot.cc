#include "kernels/simd/neon.h"
// The kernels are written over the vectors above.
#include "kernels/dot.h"

namespace jax_xsmm {
namespace {

struct UnsignedProduct : IntegerProduct {
  static Words Add(Words sums, Words a, Words b) { return vdotq_u32(sums, uint8x16_t(a), uint8x16_t(b)); }
  template <int kLane>
  static Words AddByLane(Words sums, Words a, Words b) {
    asm("udot %0.4s, %1.16b, %2.4b[%c3]" : "+w"(sums) : "w"(b), "w"(a), "i"(kLane));
    return sums;
  }
};

struct SignedProduct : IntegerProduct {
  static Words Add(Words sums, Words a, Words b) { return Words(vdotq_s32(Ints(sums), int8x16_t(a), int8x16_t(b))); }
  template <int kLane>
  static Words AddByLane(Words sums, Words a, Words b) {
    asm("sdot %0.4s, %1.16b, %2.4b[%c3]" : "+w"(sums) : "w"(b), "w"(a), "i"(kLane));
    return sums;
  }
};

template <class Product>
constexpr DotKernel ByteKernel(DotKind kind) {
  DotKernel kernel = DotKernelOf<Product>(kind, Format::kBytes, Format::kBytes, kNeonDot);
  kernel.same_signedness = true;
  return kernel;
}

constexpr DotKernel kDots[] = {ByteKernel<UnsignedProduct>(DotKind::kUnsignedBytes),
                               ByteKernel<SignedProduct>(DotKind::kSignedBytes)};

}  // namespace

namespace isa {
extern constinit const InstructionSet neon_dot = {.name = "neon_dot", .needs = kNeon | kNeonDot, .dots = kDots};
}

}  // namespace jax_xsmm
