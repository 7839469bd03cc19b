// The backend for the vector width whose header was included first.
#pragma once

#include "kernels/cells.h"
#include "kernels/dot.h"
#include "kernels/epilogue.h"
#include "kernels/expand.h"
#include "kernels/inner.h"
#include "kernels/norm.h"
#include "kernels/pack.h"

namespace jax_xsmm {
namespace {

constexpr Backend kTable = {
    .pack = PackWords,
    .dot_f32 = DotOf<F32Product>,
    .dot_f32_by_bf16 = DotOf<F32ByBf16Product>,
    .dot_f32_by_plain_bf16 = DotOf<F32ByPlainBf16Product>,
    .inner_f32 = InnerProducts<F32Product>,
    .inner_bf16 = InnerProducts<F32ByBf16Product>,
    .dot_bf16 = nullptr,
    .integer_format = Format::kS16Pairs,
    .dot_unsigned_by_signed = DotOf<S16Product>,
    .dot_signed_by_unsigned = DotOf<S16Product>,
    .convert = Convert,
    .activate = Activate,
    .activation_gradient = ActivationGradient,
    .combine = Combine,
    .sum_bytes = SumBytes,
    .add_scaled_bytes = AddScaledBytes,
    .add_offsets = AddOffsets,
    .count_bits = CountBits,
    .expand = ExpandPanel,
    .lstm = kCell<Lstm>,
    .gru = kCell<Gru<true>>,
    .gru_reset_before = kCell<Gru<false>>,
    .reset_gate = kCell<ResetGate>,
    .rnn = kCell<Rnn>,
    .moments = Moments,
    .gradient_sums = GradientSums,
    .normalize = Normalize,
    .norm_gradient = NormGradient,
    .pack_signs = PackSigns,
    .unpack_signs = UnpackSigns,
};

}  // namespace
}  // namespace jax_xsmm
