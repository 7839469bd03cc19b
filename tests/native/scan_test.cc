#include "layers/scan/scan.h"

#include <cmath>
#include <complex>

#include "harness.h"

namespace jax_xsmm {
namespace {

constexpr double kTolerance = 2e-5;

void CheckLinear(const Scope& scope, Random& random) {
  auto sizes = random.Sizes<3>(scope.work / 100);
  if (random.OneIn(3)) sizes = {1, 120 + random.Below(300), 1 + random.Below(20)};  // Time is cut.
  const Index examples = sizes[0], steps = sizes[1], width = sizes[2];              // Clang 14 captures no binding.
  const bool pairs = random.Coin(), reverse = random.Coin(), varies = steps != 1 && random.Coin();
  const Index parts = 1 + pairs, columns = width * parts, size = examples * steps * columns;
  const Index decays = varies ? size : examples * columns;
  // Near 1 in size, so that a state lasts from one span to the next.
  const Array a = random.Floats(decays, random.FloatType(), 0.01, pairs ? 0.69 : -0.98);
  const Array b = random.Floats(size, random.FloatType()), dh = random.Floats(size, b.type);
  const auto initial = random.Maybe(random.Floats(examples * columns));

  using Number = std::complex<double>;
  const auto get = [&](const auto& array, Index i) { return Number(array[i], pairs ? array[i + 1] : 0); };
  const auto add = [&](Values& values, Index i, Number x) { values[i] += x.real(), values[i + pairs] += x.imag(); };
  Values h(size), da(decays), db(size), dinitial(examples * columns);
  for (Index line = 0; line < examples * columns; line += parts) {
    const auto at = [&](Index step) {
      return (line / columns * steps + (reverse ? steps - 1 - step : step)) * columns + line % columns;
    };
    const auto began = [&](Index step) { return step ? get(h, at(step - 1)) : initial ? get(*initial, line) : 0; };
    for (Index t = 0; t < steps; ++t) add(h, at(t), get(a, varies ? at(t) : line) * began(t) + get(b, at(t)));
    Number carried = 0;
    for (Index t = steps - 1; t >= 0; --t) {
      carried += get(dh, at(t));
      add(db, at(t), carried), add(da, varies ? at(t) : line, carried * std::conj(began(t)));
      carried *= std::conj(get(a, varies ? at(t) : line));
    }
    add(dinitial, line, carried);
  }

  const bool clears = random.Coin();
  ForEachRun(scope, [&](const Backend& backend, Team& team, Memory& memory) {
    const LinearScan scan{
        examples, steps, columns, varies, reverse, pairs, clears, memory.Input(a), memory.Input(initial).as<float>()};
    const Pointer result = memory.Output(size);
    LinearScanForward(backend, team, scan, memory.Input(b), result);
    ExpectClose("h", result, h, kTolerance);
    const LinearScanGradients gradients{result, memory.Input(dh), memory.Output(decays, varies ? a.type : Type::kF32),
                                        memory.Output(size, b.type), memory.Output(examples * columns).as<float>()};
    LinearScanBackward(backend, team, scan, gradients);
    ExpectClose("da", gradients.da, da, kTolerance);
    ExpectClose("db", gradients.db, db, kTolerance);
    ExpectClose("dinitial", {gradients.dinitial}, dinitial, kTolerance);
  });
}

void CheckSelective(const Scope& scope, Random& random) {
  const auto sizes = random.Sizes<4>(scope.work / 100);
  const Index examples = sizes[0], steps = sizes[1], channels = sizes[2], states = sizes[3];
  const Index wide = examples * steps * channels, narrow = examples * steps * states,
              table = examples * channels * states;
  const bool reverse = random.Coin();
  const Array delta = random.Floats(wide, Type::kF32, 0.1, 0.1), drive = random.Floats(wide), dy = random.Floats(wide);
  const Array a = random.Floats(table, Type::kF32, 1, -1), b = random.Floats(narrow), c = random.Floats(narrow);
  const auto initial = random.Maybe(random.Floats(table)), dfinal = random.Maybe(random.Floats(table));
  const auto resets = random.Coin() ? std::nullopt : random.Maybe(random.Integers(examples * steps, Type::kBool, 0, 1));

  Values y(wide), final(table), ddelta(wide), ddrive(wide), db(narrow), dc(narrow), da(table), dinitial(table);
  for (Index i = 0; i < table; ++i) {
    const auto row = [&](Index t) { return i / states / channels * steps + (reverse ? steps - 1 - t : t); };
    const auto d = [&](Index t) { return row(t) * channels + i / states % channels; };
    const auto n = [&](Index t) { return row(t) * states + i % states; };
    const auto decay = [&](Index t) { return resets && (*resets)[row(t)] ? 0 : std::exp(delta[d(t)] * a[i]); };
    Values h(steps + 1);
    h[0] = initial ? (*initial)[i] : 0;
    for (Index t = 0; t < steps; ++t) {
      h[t + 1] = decay(t) * h[t] + drive[d(t)] * b[n(t)];
      y[d(t)] += h[t + 1] * c[n(t)], dc[n(t)] += h[t + 1] * dy[d(t)];
    }
    double carried = dfinal ? (*dfinal)[i] : 0;
    for (Index t = steps - 1; t >= 0; --t) {
      carried += dy[d(t)] * c[n(t)];
      ddrive[d(t)] += carried * b[n(t)], db[n(t)] += carried * drive[d(t)];
      carried *= decay(t);
      ddelta[d(t)] += carried * h[t] * a[i], da[i] += carried * h[t] * delta[d(t)];
    }
    final[i] = h[steps], dinitial[i] = carried;
  }

  ForEachRun(scope, [&](const Backend& backend, Team& team, Memory& memory) {
    const SelectiveScan scan{examples,
                             steps,
                             channels,
                             states,
                             reverse,
                             memory.Input(delta),
                             memory.Input(drive),
                             memory.Input(b),
                             memory.Input(c),
                             memory.Input(resets),
                             memory.Input(a),
                             memory.Input(initial)};
    const Pointer result = memory.Output(wide), last = memory.Output(table);
    SelectiveScanForward(backend, team, scan, result, last);
    ExpectClose("y", result, y, kTolerance);
    ExpectClose("final", last, final, kTolerance);
    const SelectiveScanGradients own{memory.Input(dy),     memory.Input(dfinal),  memory.Output(wide),
                                     memory.Output(wide),  memory.Output(narrow), memory.Output(narrow),
                                     memory.Output(table), memory.Output(table)};
    SelectiveScanBackward(backend, team, scan, own);
    ExpectClose("ddelta", own.ddelta, ddelta, kTolerance);
    ExpectClose("ddrive", own.ddrive, ddrive, kTolerance);
    ExpectClose("db", own.db, db, kTolerance);
    ExpectClose("dc", own.dc, dc, kTolerance);
    ExpectClose("da", own.da, da, kTolerance);
    ExpectClose("dinitial", own.dinitial, dinitial, kTolerance);
  });
}

}  // namespace

void TestScans(const Scope& scope) {
  ForEachCase(scope, [&](Random& random) { CheckLinear(scope, random), CheckSelective(scope, random); });
}

}  // namespace jax_xsmm
