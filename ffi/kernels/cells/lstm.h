// The LSTM, with gates i, f, g and o.
#pragma once

#include "kernels/cells/units.h"

namespace jax_xsmm {
namespace {

template <bool kPeepholes>
struct Lstm {
  // The peepholes are those of i, f and o.
  static Vec Peep(const auto& u, int peephole, Vec factor, Vec sum) {
    return kPeepholes ? Fma(u.Get(u.step.peepholes + peephole * u.step.hidden), factor, sum) : sum;
  }

  template <class Units>
  static void Step(const Units& u) {
    const Vec old_c = u.Get(u.step.c);
    const Vec i = Sigmoid(Peep(u, 0, old_c, u.A(0) + u.B(0))), f = Sigmoid(Peep(u, 1, old_c, u.A(1) + u.B(1)));
    const Vec g = Tanh(u.A(2) + u.B(2)), c = Fma(f, old_c, i * g), o = Sigmoid(Peep(u, 2, c, u.A(3) + u.B(3)));
    u.Record(i, f, g, o, old_c);
    u.Set(u.step.c, u.step.c_output, c);
    u.Set(u.step.next_h, {}, o);
  }

  static void Finish(const auto& u) {
    u.Set(u.step.next_h, u.step.h_output, u.Get(u.step.next_h) * Tanh(u.Get(u.step.c)));
  }

  static void Tangent(const auto& u) {
    const Vec i = u.Recorded(0), f = u.Recorded(1), g = u.Recorded(2), o = u.Recorded(3), old_c = u.Recorded(4);
    const Vec dold_c = u.Get(u.step.c), tanh_c = Tanh(Fma(f, old_c, i * g));
    const Vec di = SigmoidBackward(Peep(u, 0, dold_c, u.A(0) + u.B(0)), i);
    const Vec df = SigmoidBackward(Peep(u, 1, dold_c, u.A(1) + u.B(1)), f);
    const Vec dc = Fma(df, old_c, f * dold_c) + Fma(di, g, i * TanhBackward(u.A(2) + u.B(2), g));
    const Vec d_o = SigmoidBackward(Peep(u, 2, dc, u.A(3) + u.B(3)), o);
    u.Set(u.step.c, u.step.c_output, dc);
    u.Set(u.step.next_h, u.step.h_output, Fma(d_o, tanh_c, o * TanhBackward(dc, tanh_c)));
  }

  template <class Units>
  static void Gradient(const Units& u) {
    const Vec i = u.Recorded(0), f = u.Recorded(1), g = u.Recorded(2), o = u.Recorded(3), old_c = u.Recorded(4);
    const Vec c = Fma(f, old_c, i * g), tanh_c = Tanh(c);
    const Vec dh = u.Incoming(u.step.dh, u.step.dh_output), d_o = SigmoidBackward(dh * tanh_c, o);
    const Vec dc = Peep(u, 2, d_o, u.Incoming(u.step.dc, u.step.dc_output) + TanhBackward(dh * o, tanh_c));
    const Vec di = SigmoidBackward(dc * g, i), df = SigmoidBackward(dc * old_c, f);
    u.SetA(0, di, df, TanhBackward(dc * i, g), d_o);
    u.Set(u.step.dc, Peep(u, 0, di, Peep(u, 1, df, dc * f)));
    if (kPeepholes) u.Add(u.step.da_sums, 4, di * old_c, df * old_c, d_o * c);
    if (u.step.gated_h) u.Set(u.step.gated_h, o * tanh_c);
  }

  static constexpr Phase kPhases[] = {PhaseOf<Lstm>(0, 4, Start::kZero)};
};

template <bool kPeepholes>
constexpr Cell kLstm = {.name = kPeepholes ? "lstm_peepholes" : "lstm",
                        .gates = 4,
                        .slots = 5,
                        .phases = Lstm<kPeepholes>::kPhases,
                        .has_c = true,
                        .forget_gate = 1,
                        .peepholes = kPeepholes ? 3 : 0};

}  // namespace
}  // namespace jax_xsmm
