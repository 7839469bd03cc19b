// The steps of a selective state-space layer. Lanes are channels, so nothing is summed across them on the way forwards.
#pragma once

#include "kernels/activation.h"

namespace jax_xsmm {
namespace {

// Half of the power is 0 at the lower limit, and still finite at the upper one, where the result overflows.
inline Vec DecayOf(Vec exponent) {
  const Exponential e(AtMost(AtLeast(exponent, Splat(-87.3f)), Splat(89)));
  return Vec(Words(e.power) - (1 << 23)) * Fma(e.rest, Splat(2), Splat(2));
}

inline bool IsReset(const SelectiveSteps& run, Index step) { return run.resets && *run.resets.Row(step).as<uint8_t>(); }

// Calls visit(n, decay, what is carried over, the new state) for each state of one vector of channels.
template <class Lanes, class Visit>
[[gnu::always_inline]] inline void TakeSelectiveStep(const SelectiveSteps& run, Index step, Index i, Lanes lanes,
                                                     const Visit& visit) {
  const Vec delta = Load<Vec>(run.delta.Row(step).as<float>() + i, lanes);
  const Vec drive = Load<Vec>(run.drive.Row(step).as<float>() + i, lanes);
  const float* const b = run.b.Row(step).as<float>();
  const bool is_reset = IsReset(run, step);
  for (Index n = 0; n < run.states; ++n) {
    float* const state = run.state + n * kScanBlock + i;
    const Vec decay = DecayOf(delta * Load<Vec>(run.a + n * kScanBlock + i));
    const Vec carried = is_reset ? Vec{} : decay * Load<Vec>(state), next = Fma(drive, Splat(b[n]), carried);
    Store(state, next);
    visit(n, decay, carried, next);
  }
}

[[gnu::flatten]] void TakeSelectiveSteps(const SelectiveSteps& arguments, Matrix y) {
  const SelectiveSteps run = arguments;  // A copy, which the stores cannot alias.
  for (Index step = 0; step < run.steps; ++step) {
    const float* const c = run.c.Row(step).as<float>();
    ForEachVector(run.width, [&](Index i, auto lanes) {
      Vec sum{};
      TakeSelectiveStep(run, step, i, lanes, [&](Index n, Vec, Vec, Vec next) { sum = Fma(next, Splat(c[n]), sum); });
      if (y) Store(y.Row(step).as<float>() + i, sum, lanes);
    });
  }
}

// Takes the steps again from `state`, and then goes back through them.
[[gnu::flatten]] void SelectiveStepsBackward(const SelectiveSteps& arguments, const SelectiveGradients& buffers) {
  const SelectiveSteps run = arguments;
  const SelectiveGradients own = buffers;
  ForEachVector(run.width, [&](Index i, auto lanes) {
    const auto load = [&](Matrix from, Index step) { return Load<Vec>(from.Row(step).as<float>() + i, lanes); };
    // An empty lane is NaN where b or c is not finite, and must not reach the sums over the channels.
    Ints lane{};
    for (int index = 0; index < kLanes; ++index) lane[index] = index;
    const auto add = [&](float* sums, Vec x, Vec y) {
      Store(sums, Fma(lanes == kLanes ? x : lane < int(lanes) ? x : Vec{}, y, Load<Vec>(sums)));
    };

    for (Index step = 0; step < run.steps; ++step) {
      const Vec dy = load(own.dy, step);
      TakeSelectiveStep(run, step, i, lanes, [&](Index n, Vec decay, Vec carried, Vec next) {
        const Index at = (step * run.states + n) * kLanes;
        Store(own.decays + at, decay), Store(own.carried + at, carried), add(own.dc + at, next, dy);
      });
    }
    for (Index step = run.steps - 1; step >= 0; --step) {
      const Vec dy = load(own.dy, step), delta = load(run.delta, step), drive = load(run.drive, step);
      const float *const b = run.b.Row(step).as<float>(), *const c = run.c.Row(step).as<float>();
      const bool is_reset = IsReset(run, step);
      Vec ddelta{}, ddrive{};
      for (Index n = 0; n < run.states; ++n) {
        const Index at = (step * run.states + n) * kLanes, place = n * kScanBlock + i;
        const Vec dnext = Fma(dy, Splat(c[n]), Load<Vec>(own.dstate + place));
        const Vec dexponent = dnext * Load<Vec>(own.carried + at);
        ddelta = Fma(dexponent, Load<Vec>(run.a + place), ddelta), ddrive = Fma(dnext, Splat(b[n]), ddrive);
        Store(own.da + place, Fma(dexponent, delta, Load<Vec>(own.da + place)));
        Store(own.dstate + place, is_reset ? Vec{} : dnext * Load<Vec>(own.decays + at));
        add(own.db + at, dnext, drive);
      }
      if (own.ddelta) Store(own.ddelta.Row(step).as<float>() + i, ddelta, lanes);
      if (own.ddrive) Store(own.ddrive.Row(step).as<float>() + i, ddrive, lanes);
    }
  });
}

void SumLanes(float* lanes, Matrix sums, Index steps, Index states) {
  for (Index step = 0; step < steps; ++step) {
    for (Index n = 0; n < states; ++n, lanes += kLanes) {
      sums.Row(step).as<float>()[n] = SumOfLanes(Load<Vec>(lanes));
      Store(lanes, Vec{});
    }
  }
}

}  // namespace
}  // namespace jax_xsmm
