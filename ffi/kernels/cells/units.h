// What the cells are written with. Each is its equations and their derivatives, for one vector of hidden units.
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
  Vec A(int gate) const { return Get(step.a, gate * step.a_gate_stride) + Get(step.bias, gate * step.hidden); }
  Vec B(int gate) const { return Get(step.b, gate * step.b_gate_stride); }
  Vec BiasedB(int gate) const { return B(gate) + Get(step.recurrent_bias, gate * step.hidden); }
  Vec Recorded(int slot) const { return Get(step.record, slot * step.hidden); }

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

  void Set(float* row, Vec value) const { Store(row + unit, value, lanes); }

  // These three take consecutive gates, from the one given.
  void Add(float* sums, Index gate, auto... values) const {
    float* own = sums + gate * step.hidden;
    ((Set(own, Get(own) + values), own += step.hidden), ...);
  }
  void SetA(Index gate, auto... values) const { SetGates(step.da, step.da_sums, gate, values...); }
  void SetB(Index gate, auto... values) const { SetGates(step.db, step.db_sums, gate, values...); }

 private:
  void SetGates(Pointer row, float* sums, Index gate, auto... values) const {
    Add(sums, gate, values...);
    (StoreFloats(row, gate++ * step.hidden + unit, values, lanes), ...);
  }
};

inline Vec SigmoidBackward(Vec dy, Vec y) { return Logistic::Backward(dy, y); }
inline Vec TanhBackward(Vec dy, Vec y) { return HyperbolicTangent::Backward(dy, y); }

template <class Equations>
[[gnu::flatten]] void StepOf(const CellStep& arguments) {
  const CellStep step = arguments;  // A copy, which the stores cannot alias.
  ForEachVector(step.units,
                [&](Index unit, auto lanes) { Equations::Step(StepUnits<decltype(lanes)>{step, unit, lanes}); });
  // A core overlaps several vectors only if each takes a short chain of instructions, so a long one is cut in two.
  ForEachVector(step.units, [&](Index unit, auto lanes) {
    const StepUnits<decltype(lanes)> units{step, unit, lanes};
    if constexpr (requires { Equations::Finish(units); }) Equations::Finish(units);
  });
}

template <class Equations>
[[gnu::flatten]] void TangentOf(const CellStep& arguments) {
  const CellStep step = arguments;
  ForEachVector(step.units,
                [&](Index unit, auto lanes) { Equations::Tangent(StepUnits<decltype(lanes)>{step, unit, lanes}); });
}

template <class Equations>
[[gnu::flatten]] void GradientOf(const CellGradient& arguments) {
  const CellGradient step = arguments;
  ForEachVector(step.units, [&](Index unit, auto lanes) {
    Equations::Gradient(GradientUnits<decltype(lanes)>{step, unit, lanes});
  });
}

template <class Equations>
constexpr Phase PhaseOf(Index first_gate, Index gates, Start start) {
  return {first_gate, gates, StepOf<Equations>, TangentOf<Equations>, GradientOf<Equations>, start};
}

}  // namespace
}  // namespace jax_xsmm
