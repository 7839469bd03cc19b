// Activations and their derivatives. NaN passes through each of them; docs/precision.md states the error bounds.
#pragma once

#include "kernels/lanes.h"

namespace jax_xsmm {
namespace {

inline Vec Clamp(Vec x, float limit) { return AtMost(AtLeast(x, Splat(-limit)), Splat(limit)); }

// exp(x) = power * (1 + rest), for |x| <= 88. Keeping the 1 apart keeps exp(x) - 1 accurate near zero.
struct Exponential {
  Vec power, rest;

  explicit Exponential(Vec x) {
    constexpr float kRounder = 0x1.8p23f + 127;  // Leaves the biased exponent in the low bits.
    const Vec shifted = Fma(x, Splat(1.44269504f), Splat(kRounder)), n = shifted - kRounder;
    const Vec r = Fma(n, Splat(-1.42860677e-6f), Fma(n, Splat(-0.693145752f), x));  // x - n ln 2, in two parts.
    // A minimax fit of (exp(r) - 1 - r) / r^2 on |r| <= ln(2) / 2.
    Vec polynomial = Splat(0.00138825101f);
    polynomial = Fma(polynomial, r, Splat(0.00836658047f));
    polynomial = Fma(polynomial, r, Splat(0.0416672018f));
    polynomial = Fma(polynomial, r, Splat(0.166665432f));
    polynomial = Fma(polynomial, r, Splat(0.499999981f));
    power = Vec(Words(shifted) << 23);
    rest = Fma(polynomial, r * r, r);
  }
};

inline Vec Sigmoid(Vec x) {
  const Exponential e(Clamp(-x, 88));
  return Divide(Splat(1), Fma(e.power, e.rest, e.power + 1));
}

inline Vec Tanh(Vec x) {
  const Exponential e(Clamp(x + x, 20));
  const Vec minus_one = Fma(e.power, e.rest, e.power - 1);
  return Divide(minus_one, minus_one + 2);
}

// Each activation has Value(z), and Backward(dy, kept), where `kept` is z if it keeps its input, or else the value.
struct Identity {
  static constexpr ActivationTraits kTraits = {nullptr, false};
  static Vec Value(Vec z) { return z; }
  static Vec Backward(Vec dy, Vec) { return dy; }
};

struct Relu {
  static constexpr ActivationTraits kTraits = {"relu", false};
  static Vec Value(Vec z) { return AtLeast(z, Vec{}); }
  static Vec Backward(Vec dy, Vec y) { return y > 0 ? dy : Vec{}; }
};

struct Logistic {
  static constexpr ActivationTraits kTraits = {"sigmoid", false};
  static Vec Value(Vec z) { return Sigmoid(z); }
  static Vec Backward(Vec dy, Vec y) { return dy * (y * (1 - y)); }
};

struct HyperbolicTangent {
  static constexpr ActivationTraits kTraits = {"tanh", false};
  static Vec Value(Vec z) { return Tanh(z); }
  static Vec Backward(Vec dy, Vec y) { return dy * Fma(-y, y, Splat(1)); }
};

// z * sigmoid(g(z)). Clamping z, where the sigmoid has long saturated, gives the limits at infinity.
template <class Gate>
struct SelfGated {
  static constexpr ActivationTraits kTraits = {Gate::kName, true, true};
  static Vec Value(Vec z) { return AtLeast(z, Splat(-100)) * Sigmoid(Gate::Value(z)); }
  static Vec Backward(Vec dy, Vec z) {
    z = Clamp(z, 100);
    // The smaller of s and 1 - s, since a subtraction would lose its digits.
    const Vec g = Gate::Value(z), small = Sigmoid(g > 0 ? -g : g), large = 1 - small;
    return dy * Fma(z * Gate::Slope(z), small * large, g > 0 ? large : small);
  }
};

struct SiluGate {
  static constexpr char kName[] = "silu";
  static Vec Value(Vec z) { return z; }
  static Vec Slope(Vec) { return Splat(1); }
};

// The tanh approximation, which is JAX's default: (1 + tanh(u)) / 2 is sigmoid(2u).
struct GeluGate {
  static constexpr char kName[] = "gelu";
  static constexpr float kLinear = 1.5957691216057308f, kCubic = 0.044715f * kLinear;
  static Vec Value(Vec z) { return z * Fma(z * z, Splat(kCubic), Splat(kLinear)); }
  static Vec Slope(Vec z) { return Fma(z * z, Splat(3 * kCubic), Splat(kLinear)); }
};

// z times the normal distribution function. Beyond 13 its tail is too small for float32.
struct ExactGelu {
  static constexpr ActivationTraits kTraits = {"exact_gelu", true, true};

  struct Normal {
    Vec bell, cumulative;  // The first is exp(-z^2 / 2).

    explicit Normal(Vec z) {
      const Exponential e(z * z * -0.5f);
      const Vec t = Divide(Splat(1), Fma(z > 0 ? z : -z, Splat(0.25f), Splat(1)));
      // A minimax fit of tail / (bell * t).
      constexpr float kFit[] = {-0.158599079f, 0.308357239f, -0.220150054f, 0.211989135f,
                                0.0284124501f, 0.104950704f, 0.0983397812f, 0.099808462f};
      Vec polynomial = Splat(0.0268913321f);
      for (const float coefficient : kFit) polynomial = Fma(polynomial, t, Splat(coefficient));
      bell = Fma(e.power, e.rest, e.power);
      const Vec tail = bell * t * polynomial;
      cumulative = z > 0 ? 1 - tail : tail;
    }
  };

  static Vec Value(Vec z) { return AtLeast(z, Splat(-13)) * Normal(Clamp(z, 13)).cumulative; }
  static Vec Backward(Vec dy, Vec z) {
    z = Clamp(z, 13);
    const Normal normal(z);
    return dy * Fma(z * 0.398942280f, normal.bell, normal.cumulative);
  }
};

// log(1 + exp(z))
struct Softplus {
  static constexpr ActivationTraits kTraits = {"softplus", true};
  static Vec Value(Vec z) {
    const Exponential e(AtLeast(z > 0 ? -z : z, Splat(-88)));
    // log(1 + u) is 2 artanh(s), and s is at most a third.
    const Vec u = Fma(e.power, e.rest, e.power), s = Divide(u, u + 2);
    Vec series = Splat(2.f / 13);
#pragma GCC unroll 6
    for (int n = 11; n > 0; n -= 2) series = Fma(series, s * s, Splat(2.f / n));
    return Fma(s, series, AtLeast(z, Vec{}));
  }
  static Vec Backward(Vec dy, Vec z) { return dy * Sigmoid(z); }
};

// z * tanh(softplus(z)). With u = exp(z) and n = u (u + 2), that tanh is n / (n + 2).
struct Mish {
  static constexpr ActivationTraits kTraits = {"mish", true, true};
  static Vec InRange(Vec z) { return AtMost(AtLeast(z, Splat(-88)), Splat(20)); }
  static Vec Exp(Vec z) {
    const Exponential e(InRange(z));
    return Fma(e.power, e.rest, e.power);
  }
  static Vec Value(Vec z) {
    const Vec u = Exp(z), n = u * (u + 2);
    return AtLeast(z, Splat(-88)) * Divide(n, n + 2);
  }
  static Vec Backward(Vec dy, Vec z) {
    const Vec u = Exp(z), n = u * (u + 2), inverse = Divide(Splat(1), n + 2);
    return dy * (Fma(4 * InRange(z), u * (u + 1) * inverse, n) * inverse);
  }
};

// The others have constants.

// z between two bounds, at which the slope is 0.
struct Bounded : Activation::Constants {
  static constexpr ActivationTraits kTraits = {"bounded", false, false, true};
  Vec Value(Vec z) const { return AtMost(AtLeast(z, Splat(low)), Splat(high)); }
  Vec Backward(Vec dy, Vec y) const { return ((y > low) & (y < high)) ? dy : Vec{}; }
};

// factor * (z + offset, between two bounds). Each spelling has slopes of its own there, before the factor.
struct Clip : Activation::Constants {
  static constexpr ActivationTraits kTraits = {"clip", true, false, true};
  Vec Value(Vec z) const { return AtMost(AtLeast(z + offset, Splat(low)), Splat(high)) * factor; }
  Vec Backward(Vec dy, Vec z) const {
    const Vec u = z + offset, at_bounds = u == low ? Splat(slope_at_low) : u == high ? Splat(slope_at_high) : Vec{};
    const Vec slope = ((u > low) & (u < high)) ? Splat(1) : at_bounds;
    return slope != 0 ? dy * (slope * factor) : Vec{};
  }
};

// z times a clip from 0 to a finite bound, as in hard swish.
struct GatedClip : Activation::Constants {
  static constexpr ActivationTraits kTraits = {"gated_clip", true, false, true};
  Vec Value(Vec z) const { return AtLeast(z, Splat(-offset)) * Clip{*this}.Value(z); }
  Vec Backward(Vec dy, Vec z) const { return dy * (Clip{*this}.Value(z) + Clip{*this}.Backward(z, z)); }
};

// factor * z below 0, and z above.
struct Leaky : Activation::Constants {
  static constexpr ActivationTraits kTraits = {"leaky", true, false, true};
  Vec Value(Vec z) const { return z >= 0 ? z : z * factor; }
  Vec Backward(Vec dy, Vec z) const { return z > 0 ? dy : dy * (z == 0 ? Splat(slope_at_low) : Splat(factor)); }
};

// factor * (exp(z) - 1) up to 0, and z above.
struct ExponentialLinear : Activation::Constants {
  static constexpr ActivationTraits kTraits = {"exponential_linear", true, false, true};
  Vec Value(Vec z) const {
    const Exponential e(Clamp(z, 88));
    return z > 0 ? z : Fma(e.power, e.rest, e.power - 1) * factor;
  }
  Vec Backward(Vec dy, Vec z) const {
    const Exponential e(Clamp(z, 88));
    return z > 0 ? dy : dy * (Fma(e.power, e.rest, e.power) * factor);
  }
};

template <class Function>
[[gnu::always_inline]] inline Function WithConstants(const Activation& activation) {
  if constexpr (Function::kTraits.has_constants) return {activation.constants};
  return {};
}

template <class... Functions>
struct ActivationList {
  static constexpr ActivationTraits kTraits[] = {Functions::kTraits...};

  template <class Body>
  [[gnu::always_inline]] static void With(const Activation& activation, const Body& body) {
    int code = 0;
    ((activation.code == code++ ? body(WithConstants<Functions>(activation)) : void()), ...);
  }
};

// An activation's place is its code in exported programs: only append.
using Activations =
    ActivationList<Identity, Relu, Logistic, HyperbolicTangent, SelfGated<GeluGate>, SelfGated<SiluGate>, ExactGelu,
                   Bounded, Clip, GatedClip, Leaky, ExponentialLinear, Softplus, Mish>;

// Calls body with an instance of the activation's type, so that the choice is made outside its loops.
template <class Body>
[[gnu::always_inline]] inline void WithActivation(const Activation& activation, const Body& body) {
  Activations::With(activation, body);
}

}  // namespace
}  // namespace jax_xsmm
