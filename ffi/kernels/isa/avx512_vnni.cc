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

// Two rows at a time, for the CPUs of this backend that have VBMI2: all but Cascade Lake and Cooper Lake.
[[gnu::target("avx512vbmi2")]] void Vbmi2Expand(const uint16_t* masks, Index rows, const uint16_t* values,
                                                uint16_t* to) {
#pragma GCC unroll 4
  for (const uint16_t* end = masks + rows / 2 * 2; masks != end; masks += 2, to += 2 * kPanel) {
    const uint32_t bits = Load<uint32_t>(masks);
    __m512i next = Load<__m512i>(values);
    asm("" : "+v"(next));  // Zen 4 is very slow to expand from memory.
    Store(to, _mm512_maskz_expand_epi16(bits, next));
    values += __builtin_popcountll(bits);
  }
  if (rows % 2) Store(to, _mm256_maskz_expand_epi16(*masks, Load<__m256i>(values)));
}

void Upgrade(VectorKernels& kernels) { kernels.expand = Vbmi2Expand; }

constexpr DotKernel kDots[] = {
    DotKernelOf<ByteProduct<true>>(DotKind::kUnsignedBytes, Format::kBytes, Format::kBytes, kAvx512Vnni),
    DotKernelOf<ByteProduct<false>>(DotKind::kSignedBytes, Format::kBytes, Format::kBytes, kAvx512Vnni)};

}  // namespace

namespace isa {
extern constinit const InstructionSet avx512_vnni = {
    .name = "avx512_vnni", .needs = kVectorFeatures | kAvx512Vnni, .dots = kDots, .upgrade = {kAvx512Vbmi2, Upgrade}};
}

}  // namespace jax_xsmm
