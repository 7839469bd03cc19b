// The recurrent cells: each is its equations and their derivative, for one vector of hidden units.
#pragma once

#include "kernels/activation.h"

namespace jax_xsmm {
namespace {

// What a cell reads and writes in a step.
template <class Lanes>
struct StepUnits {
  const CellStep& step;
  Index unit;
  Lanes lanes;

  Vec Get(const float* row, Index offset = 0) const { return LoadFloats(row + offset + unit, lanes); }
  Vec A(int gate) const { return Get(step.a, gate * step.gate_stride) + Get(step.bias, gate * step.hidden); }
  Vec B(int gate) const { return Get(step.b, gate * step.gate_stride); }
  Vec BiasedB(int gate) const { return B(gate) + Get(step.recurrent_bias, gate * step.hidden); }

  void Set(float* state, Pointer output, Vec value) const {
    Store(state + unit, value, lanes);
    if (output) StoreFloats(output, unit, value, lanes);
  }

  template <class... Values>
  void Record(Values... values) const {
    if (!step.record) return;
    Index slot = 0;
    (Store(step.record + slot++ * step.hidden + unit, values, lanes), ...);
  }
};

// What a cell reads and writes on the way back.
template <class Lanes>
struct GradientUnits {
  const CellGradient& step;
  Index unit;
  Lanes lanes;

  Vec Get(const float* row) const { return LoadFloats(row + unit, lanes); }
  Vec Recorded(int slot) const { return Get(step.record + slot * step.hidden); }
  Vec Incoming(const float* state, Pointer output) const {
    return output ? Get(state) + LoadFloats(output, unit, lanes) : Get(state);
  }

  // Writes consecutive gates.
  template <class... Values>
  void Set(float* row, Values... values) const {
    Index gate = 0;
    (Store(row + gate++ * step.hidden + unit, values, lanes), ...);
  }
};

inline Vec SigmoidBackward(Vec dy, Vec y) { return Logistic::Backward(dy, y); }
inline Vec TanhBackward(Vec dy, Vec y) { return HyperbolicTangent::Backward(dy, y); }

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

template <bool kResetAfter>
struct Gru {
  template <class Units>
  static void Step(const Units& u) {
    const Vec r = Sigmoid(u.A(0) + u.BiasedB(0)), z = Sigmoid(u.A(1) + u.BiasedB(1)), b_n = u.BiasedB(2);
    const Vec n = Tanh(kResetAfter ? Fma(r, b_n, u.A(2)) : u.A(2) + b_n), h = u.Get(u.step.h);
    kResetAfter ? u.Record(r, z, n, h, b_n) : u.Record(r, z, n, h);
    u.Set(u.step.next_h, u.step.h_output, Fma(z, h, (1 - z) * n));
  }

  template <class Units>
  static void Gradient(const Units& u) {
    const Vec r = u.Recorded(0), z = u.Recorded(1), n = u.Recorded(2), h = u.Recorded(3);
    const Vec dh = u.Incoming(u.step.dh, u.step.dh_output);
    const Vec dz = SigmoidBackward(dh * (h - n), z), dn = TanhBackward(dh * (1 - z), n);
    u.Set(u.step.dh, dh * z);
    u.Set(u.step.da + u.step.hidden, dz, dn);
    if constexpr (kResetAfter) {
      const Vec dr = SigmoidBackward(dn * u.Recorded(4), r);
      u.Set(u.step.da, dr);
      u.Set(u.step.db, dr, dz, dn * r);
    }
  }
};

// With the reset before the product, r * h is needed in full before the candidate gate can start.
struct ResetGate {
  template <class Units>
  static void Step(const Units& u) {
    u.Set(u.step.next_h, {}, Sigmoid(u.A(0) + u.BiasedB(0)) * u.Get(u.step.h));
  }

  template <class Units>
  static void Gradient(const Units& u) {
    const Vec r = u.Recorded(0), h = u.Recorded(3), d_gated_h = u.Get(u.step.d_gated_h);
    u.Set(u.step.da, SigmoidBackward(d_gated_h * h, r));
    u.Set(u.step.dh, Fma(d_gated_h, r, u.Get(u.step.dh)));
    u.Set(u.step.gated_h, r * h);
  }
};

struct Rnn {
  template <class Units>
  static void Step(const Units& u) {
    WithActivation(u.step.activation, [&](auto function) {
      const Vec z = u.A(0) + u.B(0), h = function.Value(z);
      u.Record(function.kKeepsInput ? z : h);
      u.Set(u.step.next_h, u.step.h_output, h);
    });
  }

  template <class Units>
  static void Gradient(const Units& u) {
    WithActivation(u.step.activation, [&](auto function) {
      u.Set(u.step.da, function.Backward(u.Incoming(u.step.dh, u.step.dh_output), u.Recorded(0)));
    });
  }
};

template <class Equations>
[[gnu::flatten]] void StepOf(const CellStep& arguments) {
  const CellStep step = arguments;  // A copy, which the stores cannot alias.
  ForEachVector(step.units,
                [&](Index unit, auto lanes) { Equations::Step(StepUnits<decltype(lanes)>{step, unit, lanes}); });
}

template <class Equations>
[[gnu::flatten]] void GradientOf(const CellGradient& arguments) {
  const CellGradient step = arguments;
  ForEachVector(step.units, [&](Index unit, auto lanes) {
    Equations::Gradient(GradientUnits<decltype(lanes)>{step, unit, lanes});
  });
}

template <class Equations>
constexpr CellKernels kCell = {StepOf<Equations>, GradientOf<Equations>};

}  // namespace
}  // namespace jax_xsmm
