#include "kernels/simd/avx512_bf16.h"
// The kernels are written over the vectors above.
#include "kernels/dot.h"
#include "kernels/epilogue.h"
#include "kernels/norm.h"
#include "kernels/pack.h"

namespace jax_xsmm {
namespace {

struct Bf16Product : F32Product {
  static Vec Add(Vec sums, Words a, Words b) { return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b)); }
};

struct Bf16ByColumnsProduct : Bf16Product {
  static constexpr bool kAlongRows = true;
};

// The kernels that spend much of their time rounding.
void Upgrade(VectorKernels& kernels) {
  kernels.pack = PackWords, kernels.convert = Convert;
  kernels.epilogue = RunEpilogue, kernels.epilogue_gradient = EpilogueGradient;
  kernels.normalize = Normalize, kernels.norm_gradient = NormGradient;
}

constexpr DotKernel kDots[] = {
    DotKernelOf<Bf16Product>(DotKind::kBf16, Format::kBf16Pairs, Format::kBf16Pairs, kAvx512Bf16),
    DotKernelOf<Bf16ByColumnsProduct>(DotKind::kBf16ByColumns, Format::kBf16Pairs, Format::kBf16Pairs, kAvx512Bf16)};

}  // namespace

namespace isa {
extern constinit const InstructionSet avx512_bf16 = {.name = "avx512_bf16",
                                                     .needs = kVectorFeatures | kAvx512Vnni | kAvx512Bf16,
                                                     .pays_with = kFastBf16,
                                                     .dots = kDots,
                                                     .upgrade = {kAvx512Bf16, Upgrade}};
}

}  // namespace jax_xsmm
