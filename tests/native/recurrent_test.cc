#include <cmath>

#include "harness.h"
#include "recurrent_oracle.h"

namespace jax_xsmm {
namespace {

constexpr double kTolerance = 2e-5;
constexpr double kRoundedTolerance = 1e-2;  // A computed value that is near a tie may round to either bfloat16.

void DrawShape(Random& random, double work, RecurrentInputs& in) {
  if (work >= 1e6 && random.OneIn(10)) {  // Threads share the hidden units only when those are many and rows are few.
    in.rows = random.Pick({1, 3}), in.steps = 3, in.inputs = 5, in.hidden = 203;
    return;
  }
  do {
    in.steps = random.OneIn(20) ? 0 : random.Pick({1, 2, 3, 3, 4, 5, 7, 12, 35, 131});
    const auto [rows, inputs, hidden] = random.Sizes<3>(work);
    in.rows = rows, in.inputs = inputs, in.hidden = hidden;
  } while ((in.steps * in.rows + 4.0) * (in.inputs + in.hidden + work / 5e4) * (in.hidden + 4) * 2 > work);
}

RecurrentInputs AnyInputs(Random& random, double work, bool packed) {
  RecurrentInputs in{};
  DrawShape(random, work, in);
  in.cell = CellKind(random.Below(4)), in.compute = random.FloatType();
  in.reverse = random.Coin(), in.time_major = random.Coin();
  // One rounding that goes the other way could move a value across ReLU's kink.
  do in.activation = random.AnyActivation();
  while (in.activation == Activation::kRelu && in.compute == Type::kBf16);

  const Index width = GatesOf(in.cell) * in.hidden, states = in.rows * in.hidden;
  const auto kernel = [&](Index depth) {
    const Type type = packed && in.compute == Type::kBf16 ? Type::kBf16 : random.FloatType();
    return random.Floats(depth * width, type, 1 / std::sqrt(depth + 1));
  };
  const auto maybe = [&](Index count, Type type = Type::kF32) { return random.Maybe(random.Floats(count, type)); };
  in.projected = random.OneIn(5);
  if (in.projected) in.inputs = width;
  in.x = random.Floats(in.rows * in.steps * in.inputs, random.FloatType());
  in.kernel = kernel(in.projected ? 0 : in.inputs), in.recurrent_kernel = kernel(in.hidden), in.bias = maybe(width);
  in.initial_h = maybe(states), in.dfinal_h = maybe(states), in.dh = maybe(in.steps * states, random.FloatType());
  if (in.cell == CellKind::kLstm) {
    in.forget_bias = random.Pick({0, 1});
    in.initial_c = maybe(states), in.dfinal_c = maybe(states), in.dc = maybe(in.steps * states, random.FloatType());
  } else if (in.cell != CellKind::kRnn) {
    in.recurrent_bias = maybe(width);
  }
  if (random.Coin()) in.lengths = random.Integers(in.rows, Type::kS32, -1, in.steps + 1);
  if (random.Coin()) {
    in.resets = Array{Type::kBool, Values(in.rows * in.steps)};
    for (double& reset : in.resets->values) reset = random.OneIn(5);
  }
  if (random.OneIn(3)) in.factors = random.Floats(in.rows * in.steps);
  if (random.OneIn(3)) {
    in.dropouts = random.Coin() ? 1 : GatesOf(in.cell);
    in.dropout = random.Floats(states * in.dropouts);
  }
  return in;
}

// `choices` is a copy, so that every run of a case wants the same results.
void Run(const Backend& backend, Team& team, Memory& memory, const RecurrentInputs& in,
         const RecurrentOutputs& expected, bool packed, Random choices) {
  const bool lstm = in.cell == CellKind::kLstm, gru = !lstm && in.cell != CellKind::kRnn, backward = !choices.OneIn(6);
  const double tolerance = in.compute == Type::kF32 ? kTolerance : kRoundedTolerance;
  const Type sequence_type = choices.Pick({Type::kF32, in.compute});
  const Index gates = GatesOf(in.cell), states = in.rows * in.hidden;
  const auto floats = [&](const std::optional<Array>& array) { return memory.Input(array).as<float>(); };
  const auto maybe = [&](bool exists, const Values& like, Type type = Type::kF32) {
    return memory.OutputIf(exists && !choices.OneIn(5), like.size(), type);
  };
  const auto place_kernels = [&](Recurrent& layer, bool kernel_packed, bool recurrent_packed) {
    if (!in.projected) layer.kernel = memory.Kernel(in.kernel, in.inputs, in.hidden, gates, kernel_packed);
    layer.recurrent_kernel = memory.Kernel(in.recurrent_kernel, in.hidden, in.hidden, gates, recurrent_packed);
  };

  const Cell& cell = backend.cells[int(in.cell)];
  Recurrent layer{.cell = cell,
                  .activation = in.activation,
                  .compute = in.compute,
                  .reverse = in.reverse,
                  .time_major = in.time_major,
                  .rows = in.rows,
                  .steps = in.steps,
                  .inputs = in.inputs,
                  .hidden = in.hidden,
                  .x = memory.Input(in.x),
                  .kernel = {},
                  .recurrent_kernel = {},
                  .initial_h = floats(in.initial_h),
                  .lengths = memory.Input(in.lengths).as<int32_t>(),
                  .resets = memory.Input(in.resets).as<uint8_t>(),
                  .h = memory.OutputIf(backward || choices.Coin(), in.steps * states, sequence_type),
                  .record = memory.OutputIf(backward, in.steps * states * cell.slots).as<float>(),
                  .factors = floats(in.factors),
                  .dropout = floats(in.dropout),
                  .dropouts = in.dropouts};
  const Index which = packed ? 1 + choices.Below(3) : 0;
  place_kernels(layer, which & 1, which & 2);
  RecurrentForwardArrays arrays{floats(in.bias),
                                floats(in.recurrent_bias),
                                floats(in.initial_c),
                                in.forget_bias,
                                maybe(lstm, expected.c, sequence_type),
                                maybe(lstm, expected.final_c).as<float>(),
                                memory.Output(states).as<float>()};
  if (choices.Coin()) {  // A final state may be written over the initial one.
    if (in.initial_h) layer.initial_h = arrays.final_h = memory.Writable(*in.initial_h).as<float>();
    if (in.initial_c) arrays.initial_c = arrays.final_c = memory.Writable(*in.initial_c).as<float>();
  }
  RecurrentForward(backend, team, layer, arrays);
  ExpectClose("h", layer.h, expected.h, tolerance);
  ExpectClose("c", arrays.c, expected.c, tolerance);
  ExpectClose("final_h", {arrays.final_h}, expected.final_h, tolerance);
  ExpectClose("final_c", {arrays.final_c}, expected.final_c, tolerance);
  if (!backward) return;

  place_kernels(layer, false, false);
  layer.initial_h = floats(in.initial_h);
  const RecurrentGradients gradients{memory.Input(in.dh),
                                     memory.Input(in.dc),
                                     floats(in.dfinal_h),
                                     floats(in.dfinal_c),
                                     maybe(true, expected.dx, in.x.type),
                                     maybe(!in.projected, expected.dkernel, in.kernel.type),
                                     maybe(true, expected.drecurrent_kernel, in.recurrent_kernel.type),
                                     maybe(true, expected.dbias),
                                     maybe(gru, expected.drecurrent_bias),
                                     maybe(true, expected.dinitial_h).as<float>(),
                                     maybe(lstm, expected.dinitial_c).as<float>()};
  RecurrentBackward(backend, team, layer, gradients);
  ExpectClose("dx", gradients.dx, expected.dx, tolerance);
  ExpectClose("dkernel", gradients.dkernel, expected.dkernel, tolerance);
  ExpectClose("drecurrent_kernel", gradients.drecurrent_kernel, expected.drecurrent_kernel, tolerance);
  ExpectClose("dbias", gradients.dbias, expected.dbias, tolerance);
  ExpectClose("drecurrent_bias", gradients.drecurrent_bias, expected.drecurrent_bias, tolerance);
  ExpectClose("dinitial_h", {gradients.dinitial_h}, expected.dinitial_h, tolerance);
  ExpectClose("dinitial_c", {gradients.dinitial_c}, expected.dinitial_c, tolerance);
}

}  // namespace

void TestRecurrent(const Scope& scope) {
  ForEachCase(scope, [&](Random& random) {
    const bool packed = random.OneIn(3);
    const RecurrentInputs inputs = AnyInputs(random, scope.work, packed);
    const RecurrentOutputs expected = RecurrentOracle(inputs);
    ForEachRun(scope, [&](const Backend& backend, Team& team, Memory& memory) {
      Run(backend, team, memory, inputs, expected, packed, random);
    });
  });
}

}  // namespace jax_xsmm
