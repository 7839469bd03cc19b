// The GRU, with gates r, z and n, and its reset after the recurrent product or before it.
#pragma once

#include "kernels/cells/units.h"

namespace jax_xsmm {
namespace {

template <bool kResetAfter, bool kAttends>
struct Gru {
  static Vec Attended(const auto& u, Vec z) { return kAttends ? z * (1 - u.step.attention) : z; }

  template <class Units>
  static void Step(const Units& u) {
    const Vec r = Sigmoid(u.A(0) + u.BiasedB(0)), z = Sigmoid(u.A(1) + u.BiasedB(1)), b_n = u.BiasedB(2);
    const Vec n = Tanh(kResetAfter ? Fma(r, b_n, u.A(2)) : u.A(2) + b_n), h = u.Get(u.step.h);
    kResetAfter ? u.Record(r, z, n, h, b_n) : u.Record(r, z, n, h);
    u.Set(u.step.next_h, u.step.h_output, Fma(Attended(u, z), h, (1 - Attended(u, z)) * n));
  }

  static void Tangent(const auto& u) {
    const Vec r = u.Recorded(0), z = u.Recorded(1), n = u.Recorded(2), h = u.Recorded(3);
    Vec recurrent = u.B(2);
    if constexpr (kResetAfter) recurrent = Fma(SigmoidBackward(u.A(0) + u.B(0), r), u.Recorded(4), r * recurrent);
    const Vec dz = Attended(u, SigmoidBackward(u.A(1) + u.B(1), z)), dn = TanhBackward(u.A(2) + recurrent, n);
    const Vec mixed = Fma(Attended(u, z), u.Get(u.step.h), (1 - Attended(u, z)) * dn);
    u.Set(u.step.next_h, u.step.h_output, Fma(dz, h - n, mixed));
  }

  template <class Units>
  static void Gradient(const Units& u) {
    const Vec r = u.Recorded(0), z = u.Recorded(1), n = u.Recorded(2), h = u.Recorded(3);
    const Vec dh = u.Incoming(u.step.dh, u.step.dh_output);
    const Vec dz = SigmoidBackward(Attended(u, dh * (h - n)), z), dn = TanhBackward(dh * (1 - Attended(u, z)), n);
    u.Set(u.step.dh, dh * Attended(u, z));
    u.SetA(1, dz, dn);
    if (kAttends) u.Set(u.step.attention_terms, dh * (n - h) * z);
    if constexpr (kResetAfter) {
      const Vec dr = SigmoidBackward(dn * u.Recorded(4), r);
      u.SetA(0, dr);
      u.SetB(0, dr, dz, dn * r);
    }
  }
};

// With the reset before the product, r * h is needed in full before the candidate gate can start.
struct ResetGate {
  template <class Units>
  static void Step(const Units& u) {
    u.Set(u.step.next_h, {}, Sigmoid(u.A(0) + u.BiasedB(0)) * u.Get(u.step.h));
  }

  static void Tangent(const auto& u) {
    const Vec r = u.Recorded(0);
    u.Set(u.step.next_h, {}, Fma(SigmoidBackward(u.A(0) + u.B(0), r), u.Recorded(3), r * u.Get(u.step.h)));
  }

  template <class Units>
  static void Gradient(const Units& u) {
    const Vec r = u.Recorded(0), h = u.Recorded(3), d_gated_h = u.Get(u.step.d_gated_h);
    u.SetA(0, SigmoidBackward(d_gated_h * h, r));
    u.Set(u.step.dh, Fma(d_gated_h, r, u.Get(u.step.dh)));
    u.Set(u.step.gated_h, r * h);
  }
};

template <bool kAttends>
constexpr Phase kGruPhases[1] = {PhaseOf<Gru<true, kAttends>>(0, 3, Start::kResume)};
template <bool kAttends>
constexpr Cell kGru = {.name = kAttends ? "gru_attention" : "gru",
                       .gates = 3,
                       .slots = 5,
                       .phases = kGruPhases<kAttends>,
                       .has_recurrent_bias = true,
                       .writes_db = true,
                       .attends = kAttends};

template <bool kAttends>
constexpr Phase kGruResetBeforePhases[2] = {PhaseOf<ResetGate>(0, 2, Start::kResume),
                                            PhaseOf<Gru<false, kAttends>>(2, 1, Start::kZero)};
template <bool kAttends>
constexpr Cell kGruResetBefore = {.name = kAttends ? "gru_reset_before_attention" : "gru_reset_before",
                                  .gates = 3,
                                  .slots = 4,
                                  .phases = kGruResetBeforePhases<kAttends>,
                                  .has_recurrent_bias = true,
                                  .attends = kAttends};

}  // namespace
}  // namespace jax_xsmm
