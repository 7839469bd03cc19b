// The LSTM, with gates i, f, g and o.
#pragma once

#include "kernels/cells/units.h"

namespace jax_xsmm {
namespace {

struct Lstm {
  template <class Units>
  static void Step(const Units& u) {
    const Vec i = Sigmoid(u.A(0) + u.B(0)), f = Sigmoid(u.A(1) + u.B(1));
    const Vec g = Tanh(u.A(2) + u.B(2)), o = Sigmoid(u.A(3) + u.B(3));
    const Vec old_c = u.Get(u.step.c), c = Fma(f, old_c, i * g);
    u.Record(i, f, g, o, old_c);
    u.Set(u.step.c, u.step.c_output, c);
    u.Set(u.step.next_h, u.step.h_output, o * Tanh(c));
  }

  template <class Units>
  static void Gradient(const Units& u) {
    const Vec i = u.Recorded(0), f = u.Recorded(1), g = u.Recorded(2), o = u.Recorded(3), old_c = u.Recorded(4);
    const Vec tanh_c = Tanh(Fma(f, old_c, i * g));
    const Vec dh = u.Incoming(u.step.dh, u.step.dh_output);
    const Vec dc = u.Incoming(u.step.dc, u.step.dc_output) + TanhBackward(dh * o, tanh_c);
    u.Set(u.step.da, SigmoidBackward(dc * g, i), SigmoidBackward(dc * old_c, f), TanhBackward(dc * i, g),
          SigmoidBackward(dh * tanh_c, o));
    u.Set(u.step.dc, dc * f);
  }
};

constexpr Phase kLstmPhases[] = {PhaseOf<Lstm>(0, 4, Start::kZero)};
constexpr Cell kLstm = {.name = "lstm", .gates = 4, .slots = 5, .phases = kLstmPhases, .has_c = true, .forget_gate = 1};

}  // namespace
}  // namespace jax_xsmm
