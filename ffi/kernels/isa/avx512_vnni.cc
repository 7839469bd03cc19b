#include "kernels/simd/avx512.h"
// The kernels are written over the vectors above.
#include "kernels/dot.h"

namespace jax_xsmm {
namespace {

template <bool kUnsignedA>
struct ByteProduct : IntegerProduct {
  // With the intrinsic, GCC 12 copies every sum to another register and back.
  static Words Add(Words sums, Words a, Words b) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(kUnsignedA ? a : b), "v"(kUnsignedA ? b : a));
    return sums;
  }
};

}  // namespace

void VnniUnsignedBySigned(const Dot& dot) { DotOf<ByteProduct<true>>(dot); }
void VnniSignedByUnsigned(const Dot& dot) { DotOf<ByteProduct<false>>(dot); }

}  // namespace jax_xsmm
