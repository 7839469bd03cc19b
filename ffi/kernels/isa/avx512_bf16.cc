#include "kernels/simd/avx512.h"
// The kernels are written over the vectors above.
#include "kernels/dot.h"

namespace jax_xsmm {
namespace {

struct Bf16Product : F32Product {
  static Vec Add(Vec sums, Words a, Words b) { return _mm512_dpbf16_ps(sums, __m512bh(a), __m512bh(b)); }
};

}  // namespace

void Avx512Bf16Dot(const Dot& dot) { DotOf<Bf16Product>(dot); }

}  // namespace jax_xsmm
