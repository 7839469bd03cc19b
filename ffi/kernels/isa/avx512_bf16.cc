#include "kernels/simd/avx512.h"
// The kernels are written over the vectors above.
#include "kernels/dot.h"

namespace jax_xsmm {
namespace {

struct Bf16Product : F32Product {
  static Vec Add(Vec sums, Words a, Words b) { return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b)); }
};

constexpr DotKernel kDots[] = {
    DotKernelOf<Bf16Product>(DotKind::kBf16, Format::kBf16Pairs, Format::kBf16Pairs, kAvx512Bf16)};

}  // namespace

namespace isa {
extern constinit const InstructionSet avx512_bf16 = {
    .name = "avx512_bf16", .needs = kVectorFeatures | kAvx512Vnni | kAvx512Bf16, .pays_with = kFastBf16, .dots = kDots};
}

}  // namespace jax_xsmm
