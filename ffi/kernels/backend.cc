#include "kernels/backend.h"

namespace jax_xsmm {

#ifdef __x86_64__
namespace {

// Tiles and vectors read the same formats, so the choice is made block by block.
template <DotKernel kTiles, DotKernel kVectors>
void TilesUnlessSmall(const Dot& dot) {
  (dot.rows >= 4 && dot.words >= 8 ? kTiles : kVectors)(dot);
}

// The instruction sets after AVX-512 add only a few kernels.
Backend Extended(Isa isa) {
  Backend backend = kAvx512Backend;
  backend.integer_format = Format::kBytes;
  backend.dot_unsigned_by_signed = VnniUnsignedBySigned;
  backend.dot_signed_by_unsigned = VnniSignedByUnsigned;
  if (__builtin_cpu_supports("avx512vbmi2")) backend.expand = Vbmi2Expand;
  if (isa >= Isa::kAvx512Bf16) backend.dot_bf16 = Avx512Bf16Dot;
  if (isa >= Isa::kAmx) {
    backend.dot_bf16 = TilesUnlessSmall<AmxBf16Dot, Avx512Bf16Dot>;
    backend.dot_unsigned_by_signed = TilesUnlessSmall<AmxUnsignedBySigned, VnniUnsignedBySigned>;
    backend.dot_signed_by_unsigned = TilesUnlessSmall<AmxSignedByUnsigned, VnniSignedByUnsigned>;
  }
  return backend;
}

}  // namespace

const Backend& BackendFor(Isa isa) {
  static const Backend backends[] = {
      kPortableBackend,           kAvx2Backend,       kAvx512Backend, Extended(Isa::kAvx512Vnni),
      Extended(Isa::kAvx512Bf16), Extended(Isa::kAmx)};
  return backends[static_cast<int>(isa)];
}
#else
const Backend& BackendFor(Isa) { return kPortableBackend; }
#endif

Isa DefaultIsa() { return WidestIsa() == Isa::kAvx512Bf16 && !HasFastBf16() ? Isa::kAvx512Vnni : WidestIsa(); }

}  // namespace jax_xsmm
