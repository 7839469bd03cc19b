#include "layers/scan/scan.h"
#include "xla/handlers.h"

namespace jax_xsmm {
namespace {

constexpr double kWorkPerElement = 64, kWorkPerState = 32;  // Multiply-adds that take as long.

// The buffers and attributes that the two passes have in common.
struct LinearScanCall {
  LinearScanCall(Call& call, std::string_view first)
      : call(call),
        reverse(call.Code("reverse", 2)),
        pairs(call.Code("pairs", 2)),
        clears(call.Code("clears", 2)),
        sequence(call.Operand(first, kFloats, {examples, steps, width})),
        a(call.Operand("a", kFloats, {examples, own_steps, width})),
        initial(call.Operand("initial", kFloat32, {examples, width}, kOptional)) {
    Call::Require(own_steps == 1 || own_steps == Index(steps), "a", "must have one step, or all");
    Call::Require(!pairs || width % 2 == 0, first, "must hold whole pairs");
  }

  void Run(FunctionRef<void(const LinearScan&, Index, Team&)> body) {
    call.ForEachGroup(kWorkPerElement * sequence.size(), [&](Index group, const Backend&, Team& team) {
      body({examples, steps, width, own_steps != 1, reverse, pairs, clears, a[group], initial[group].as<float>()},
           group, team);
    });
  }

  Call& call;
  const Size examples, steps, own_steps, width;
  const bool reverse, pairs, clears;
  const Array sequence, a, initial;
};

struct SelectiveScanCall {
  explicit SelectiveScanCall(Call& call)
      : call(call),
        reverse(call.Code("reverse", 2)),
        delta(call.Operand("delta", kFloat32, {examples, steps, channels})),
        drive(call.Operand("drive", kFloat32, {examples, steps, channels})),
        b(call.Operand("b", kFloat32, {examples, steps, states})),
        c(call.Operand("c", kFloat32, {examples, steps, states})),
        resets(call.Operand("resets", {Type::kBool}, {examples, steps}, kOptional)),
        a(call.Operand("a", kFloat32, {examples, channels, states})),
        initial(call.Operand("initial", kFloat32, {examples, channels, states}, kOptional)) {}

  Array Result(std::string_view name, const Size& rows, const Size& columns) {
    return call.Result(name, kFloat32, {examples, rows, columns}, kOptional);
  }

  void Run(FunctionRef<void(const SelectiveScan&, Index, Team&)> body) {
    call.ForEachGroup(kWorkPerState * delta.size() * states, [&](Index group, const Backend&, Team& team) {
      body({examples, steps, channels, states, reverse, delta[group], drive[group], b[group], c[group], resets[group],
            a[group], initial[group]},
           group, team);
    });
  }

  Call& call;
  const Size examples, steps, channels, states;
  const bool reverse;
  const Array delta, drive, b, c, resets, a, initial;
};

}  // namespace

void HandleLinearScanForward(Call& call) {
  LinearScanCall pass(call, "b");
  const Array h = call.Result("h", kFloats, {pass.examples, pass.steps, pass.width});
  pass.Run([&](const LinearScan& scan, Index group, Team& team) {
    LinearScanForward(call.backend(), team, scan, pass.sequence[group], h[group]);
  });
}

void HandleLinearScanBackward(Call& call) {
  LinearScanCall pass(call, "dh");
  const Array da = call.Result("da", pass.own_steps == 1 ? kFloat32 : kFloats,
                               {pass.examples, pass.own_steps, pass.width}, kOptional);
  const Array h = call.Operand("h", kFloats, {pass.examples, pass.steps, pass.width}, bool(da));
  const Array db = call.Result("db", kFloats, {pass.examples, pass.steps, pass.width}, kOptional);
  const Array dinitial = call.Result("dinitial", kFloat32, {pass.examples, pass.width}, kOptional);
  pass.Run([&](const LinearScan& scan, Index group, Team& team) {
    LinearScanBackward(call.backend(), team, scan,
                       {h[group], pass.sequence[group], da[group], db[group], dinitial[group].as<float>()});
  });
}

void HandleSelectiveScanForward(Call& call) {
  SelectiveScanCall pass(call);
  const Array y = pass.Result("y", pass.steps, pass.channels), final = pass.Result("final", pass.channels, pass.states);
  pass.Run([&](const SelectiveScan& scan, Index group, Team& team) {
    SelectiveScanForward(call.backend(), team, scan, y[group], final[group]);
  });
}

void HandleSelectiveScanBackward(Call& call) {
  SelectiveScanCall pass(call);
  const Size &steps = pass.steps, &channels = pass.channels, &states = pass.states;
  const Array dy = call.Operand("dy", kFloat32, {pass.examples, steps, channels});
  const Array dfinal = call.Operand("dfinal", kFloat32, {pass.examples, channels, states}, kOptional);
  const Array ddelta = pass.Result("ddelta", steps, channels), ddrive = pass.Result("ddrive", steps, channels);
  const Array db = pass.Result("db", steps, states), dc = pass.Result("dc", steps, states);
  const Array da = pass.Result("da", channels, states), dinitial = pass.Result("dinitial", channels, states);
  pass.Run([&](const SelectiveScan& scan, Index group, Team& team) {
    SelectiveScanBackward(
        call.backend(), team, scan,
        {dy[group], dfinal[group], ddelta[group], ddrive[group], db[group], dc[group], da[group], dinitial[group]});
  });
}

}  // namespace jax_xsmm
