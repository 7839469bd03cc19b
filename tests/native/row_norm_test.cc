#include "layers/row_norm/row_norm.h"

#include <cmath>

#include "harness.h"

namespace jax_xsmm {
namespace {

constexpr double kTolerance = 2e-5, kEpsilon = 0.1;

void Check(const Scope& scope, Random& random) {
  const auto sizes = random.Sizes<5>(scope.work / 50);
  Index examples = sizes[0], outer = sizes[1], groups = sizes[2], width = sizes[3], inner = sizes[4];
  if (random.Coin()) width *= outer, examples *= inner, outer = inner = 1;
  if (random.OneIn(10))
    examples = 1 + random.Below(3), outer = inner = 1, groups = 2, width = 2040 + random.Below(5000);
  // Channels first, on both sides of each limit of the method that takes a channel for a row.
  if (random.OneIn(5)) {
    examples = 1 + random.Below(20), outer = 1, groups = 1 + random.Below(3),
    width = random.Pick({1, 3, 16, 17, 64, 65});
    inner = width < 64 && examples < 8 ? random.Pick({200, 256, 257}) : random.Pick({15, 16, 17, 32, 49});
  }
  groups = std::max<Index>(groups, 1);
  const Index channels = groups * width, size = examples * outer * channels * inner, count = outer * width * inner;
  const bool centred = random.Coin();
  const Activation activation = random.Pick({Activation::kNone, kTanh, kSilu});
  const Array x = random.Floats(size, random.FloatType(), 1, random.Pick({0, 10})), dy = random.Floats(size, x.type);
  const auto residual = random.Maybe(random.Floats(size, x.type));
  const auto scale = random.Maybe(random.Floats(channels)), bias = random.Maybe(random.Floats(channels));

  Values y(size), dz(size), dx(size), dscale(channels), dbias(channels);
  for (Index row = 0; row < examples * groups; ++row) {
    const auto mean_of = [&](auto term) {
      double sum = 0;
      for (Index place = 0; place < count; ++place) {
        const Index c = row % groups * width + place / inner % width,
                    line = row / groups * outer + place / inner / width;
        sum += term((line * channels + c) * inner + place % inner, c);
      }
      return sum / count;
    };
    const double mean = centred * mean_of([&](Index i, Index) { return x[i]; });
    const double deviation = std::sqrt(mean_of([&](Index i, Index) { return std::pow(x[i] - mean, 2); }) + kEpsilon);
    const auto normalized = [&](Index i) { return (x[i] - mean) / deviation; };
    const auto gain = [&](Index c) { return scale ? (*scale)[c] : 1; };
    const double plain = mean_of([&](Index i, Index c) {
      const auto [value, slope] =
          Activated(activation, normalized(i) * gain(c) + (bias ? (*bias)[c] : 0) + (residual ? (*residual)[i] : 0));
      y[i] = value, dz[i] = dy[i] * slope, dbias[c] += dz[i], dscale[c] += dz[i] * normalized(i);
      return dz[i] * gain(c);
    });
    const double weighted = mean_of([&](Index i, Index c) { return dz[i] * gain(c) * normalized(i); });
    mean_of([&](Index i, Index c) {
      return dx[i] = (dz[i] * gain(c) - centred * plain - normalized(i) * weighted) / deviation;
    });
  }

  ForEachRun(scope, [&](const Backend& backend, Team& team, Memory& memory) {
    const RowNorm norm{examples,
                       outer,
                       channels,
                       inner,
                       groups,
                       centred,
                       activation,
                       memory.Input(x),
                       memory.Input(residual),
                       memory.Input(scale).as<float>(),
                       memory.Input(bias).as<float>(),
                       memory.Output(examples * groups * 3).as<RowStatistics>()};
    const Pointer result = memory.Output(size, x.type);
    RowNormForward(backend, team, norm, kEpsilon, result);
    ExpectClose("y", result, y, kTolerance);
    const RowNormGradients gradients{memory.Input(dy), memory.Output(size, x.type),
                                     memory.OutputIf(bool(residual), size, x.type),
                                     memory.OutputIf(bool(scale), channels), memory.OutputIf(bool(bias), channels)};
    RowNormBackward(backend, team, norm, gradients);
    ExpectClose("dx", gradients.dx, dx, kTolerance);
    ExpectClose("dresidual", gradients.dresidual, dz, kTolerance);
    ExpectClose("dscale", gradients.dscale, dscale, kTolerance);
    ExpectClose("dbias", gradients.dbias, dbias, kTolerance);
  });
}

}  // namespace

void TestRowNorm(const Scope& scope) {
  ForEachCase(scope, [&](Random& random) { Check(scope, random); });
}

}  // namespace jax_xsmm
