// The plain recurrent cell, with any activation.
#pragma once

#include "kernels/cells/units.h"

namespace jax_xsmm {
namespace {

struct Rnn {
  template <class Units>
  static void Step(const Units& u) {
    WithActivation(u.step.activation, [&](auto function) {
      const Vec z = u.A(0) + u.B(0), h = function.Value(z);
      u.Record(function.kTraits.keeps_input ? z : h);
      u.Set(u.step.next_h, u.step.h_output, h);
    });
  }

  static void Tangent(const auto& u) {
    WithActivation(u.step.activation, [&](auto function) {
      u.Set(u.step.next_h, u.step.h_output, function.Backward(u.A(0) + u.B(0), u.Recorded(0)));
    });
  }

  template <class Units>
  static void Gradient(const Units& u) {
    WithActivation(u.step.activation, [&](auto function) {
      u.SetA(0, function.Backward(u.Incoming(u.step.dh, u.step.dh_output), u.Recorded(0)));
    });
  }
};

constexpr Phase kRnnPhases[] = {PhaseOf<Rnn>(0, 1, Start::kZero)};
constexpr Cell kRnn = {.name = "rnn", .gates = 1, .slots = 1, .phases = kRnnPhases};

}  // namespace
}  // namespace jax_xsmm
