#include "gemm/blocking.h"
#include "layers/recurrent/recurrent.h"
#include "xla/handlers.h"

namespace jax_xsmm {
namespace {

// The buffers and attributes that the passes have in common.
struct RecurrentCall {
  RecurrentCall(Call& call, bool forward, bool writes_record)
      : call(call),
        cell(call.backend().cells[call.Code("cell", call.backend().cells.size)]),
        activation(ActivationOf(call)),
        compute(ComputeType(call)),
        reverse(call.Integer("reverse")),
        time_major(call.Integer("time_major")),
        projects(cell.has_c && (call.HasOperand("projection") || call.HasOperand("packed_projection"))),
        major(time_major ? steps : rows),
        minor(time_major ? rows : steps),
        h_size(projects ? projected : hidden),
        x(call.Operand("x", kFloats, {major, minor, inputs})),
        final_h(forward ? StateResult("final_h", h_size, true) : Array()),
        h(forward ? SequenceResult("h", h_size) : call.Operand("h", kFloats, {major, minor, h_size})),
        projection(projects ? Projection(forward) : KernelOperand()),
        width(cell.gates * hidden),
        has_kernel(call.HasOperand("kernel") || call.HasOperand("packed_kernel")),
        kernel(has_kernel ? KernelOperand(call, "kernel", inputs, hidden, cell.gates, forward) : KernelOperand()),
        recurrent_kernel(call, "recurrent_kernel", h_size, hidden, cell.gates, forward),
        initial_h(State("initial_h", h_size)),
        lengths(call.Operand("lengths", {Type::kS32}, {rows}, kOptional)),
        resets(call.Operand("resets", {Type::kBool}, {major, minor}, kOptional)),
        mask(call.Operand("mask", {Type::kBool}, {major, minor}, kOptional)),
        peeping(cell.peepholes),
        peepholes(cell.peepholes ? call.Operand("peepholes", kFloat32, {peeping, hidden}) : Array()),
        attention(cell.attends ? call.Operand("attention", kFloat32, {major, minor}) : Array()),
        factors(call.Operand("factors", kFloat32, {major, minor}, kOptional)),
        dropout(call.Operand("dropout", kFloat32, {rows, dropouts, h_size}, kOptional)) {
    Call::Require(!dropout || dropouts == 1 || dropouts == cell.gates, "dropout", "must be for all gates, or for each");
    Call::Require(has_kernel || Index(inputs) == width, "kernel", "is missing");
    // Saved programs may type the record as opaque words.
    const Size slots(cell.slots * hidden);
    record = writes_record ? call.Result("record", {Type::kF32, Type::kU32}, {steps, rows, slots}, kOptional)
                           : call.Operand("record", {Type::kF32, Type::kU32}, {steps, rows, slots});
  }

  KernelOperand Projection(bool forward) {
    // Panels do not tell the number of hidden units.
    forward ? StateResult("final_c", hidden, true) : call.Operand("projection", kFloats, {hidden, projected});
    Call::Require(hidden > 0 && projected > 0, "projection", "is empty");
    return {call, "projection", hidden, projected, 1, forward};
  }

  Array State(std::string_view name, const Size& size) { return call.Operand(name, kFloat32, {rows, size}, kOptional); }
  Array StateResult(std::string_view name, const Size& size, bool required = false) {
    return call.Result(name, kFloat32, {rows, size}, required);
  }
  Array SequenceResult(std::string_view name, const Size& features) {
    return call.Result(name, kFloats, {major, minor, features}, kOptional);
  }

  // One large product for the inputs, and a small one at each step.
  double Work() const {
    return ProductWork(double(steps) * rows, width, has_kernel ? Index(inputs) : 0) +
           steps * StepWork(cell, rows, hidden, projected);
  }

  Recurrent Layer(Index group) const {
    return {cell,
            activation,
            compute,
            reverse,
            time_major,
            rows,
            steps,
            inputs,
            hidden,
            x[group],
            kernel[group],
            recurrent_kernel[group],
            initial_h[group].as<float>(),
            lengths[group].as<int32_t>(),
            resets[group].as<uint8_t>(),
            h[group],
            record[group].as<float>(),
            mask[group].as<uint8_t>(),
            peepholes[group].as<float>(),
            attention[group].as<float>(),
            projection[group],
            projected,
            factors[group].as<float>(),
            dropout[group].as<float>(),
            dropouts};
  }

  Call& call;
  const Cell& cell;
  const Activation activation;
  const Type compute;
  const bool reverse, time_major, projects;
  const Size rows, steps, inputs, hidden, projected, &major, &minor, &h_size;
  const Array x, final_h, h;
  const KernelOperand projection;
  const Size width;
  const bool has_kernel;  // If not, x is the input's share of the gates already.
  const KernelOperand kernel, recurrent_kernel;
  const Array initial_h, lengths, resets, mask;
  const Size peeping, dropouts;
  const Array peepholes, attention, factors, dropout;
  Array record;
};

void StepForward(Call& call, bool of_tangents) {
  RecurrentCall pass(call, true, !of_tangents);
  const bool has_c = pass.cell.has_c;
  const float forget_bias = of_tangents ? 0 : call.Float("forget_bias");
  const Array bias = call.Operand("bias", kFloat32, {pass.width}, kOptional);
  const Array recurrent_bias =
      pass.cell.has_recurrent_bias ? call.Operand("recurrent_bias", kFloat32, {pass.width}, kOptional) : Array();
  const Array initial_c = has_c ? pass.State("initial_c", pass.hidden) : Array();
  const Array c = has_c ? pass.SequenceResult("c", pass.hidden) : Array();
  const Array final_c = has_c ? pass.StateResult("final_c", pass.hidden) : Array();
  call.ForEachGroup(pass.Work(), [&](Index group, const Backend& backend, Team& team) {
    RecurrentForward(backend, team, pass.Layer(group),
                     {bias[group].as<float>(), recurrent_bias[group].as<float>(), initial_c[group].as<float>(),
                      forget_bias, c[group], final_c[group].as<float>(), pass.final_h[group].as<float>(), of_tangents});
  });
}

}  // namespace

void HandleRecurrentForward(Call& call) { StepForward(call, false); }
void HandleRecurrentTangent(Call& call) { StepForward(call, true); }

void HandleRecurrentBackward(Call& call) {
  RecurrentCall pass(call, false, false);
  const Array dh = call.Operand("dh", kFloats, {pass.major, pass.minor, pass.h_size}, kOptional);
  const Array dc = call.Operand("dc", kFloats, {pass.major, pass.minor, pass.hidden}, kOptional);
  const Array dfinal_h = pass.State("dfinal_h", pass.h_size), dfinal_c = pass.State("dfinal_c", pass.hidden);
  const Array dx = pass.SequenceResult("dx", pass.inputs);
  const Array dkernel =
      !pass.has_kernel ? Array() : call.Result("dkernel", kFloats, {pass.inputs, pass.width}, kOptional);
  const Array drecurrent_kernel = call.Result("drecurrent_kernel", kFloats, {pass.h_size, pass.width}, kOptional);
  const Array dbias = call.Result("dbias", kFloat32, {pass.width}, kOptional);
  const Array drecurrent_bias = call.Result("drecurrent_bias", kFloat32, {pass.width}, kOptional);
  const Array dinitial_h = pass.StateResult("dinitial_h", pass.h_size),
              dinitial_c = pass.StateResult("dinitial_c", pass.hidden);
  const Array dpeepholes =
      pass.peepholes ? call.Result("dpeepholes", kFloat32, {pass.peeping, pass.hidden}, kOptional) : Array();
  const Array dattention =
      pass.attention ? call.Result("dattention", kFloat32, {pass.major, pass.minor}, kOptional) : Array();
  const Array dprojection =
      pass.projects ? call.Result("dprojection", kFloats, {pass.hidden, pass.projected}, kOptional) : Array();
  call.ForEachGroup(2 * pass.Work(), [&](Index group, const Backend& backend, Team& team) {
    RecurrentBackward(
        backend, team, pass.Layer(group),
        {dh[group], dc[group], dfinal_h[group].as<float>(), dfinal_c[group].as<float>(), dx[group], dkernel[group],
         drecurrent_kernel[group], dbias[group], drecurrent_bias[group], dinitial_h[group].as<float>(),
         dinitial_c[group].as<float>(), dpeepholes[group], dattention[group], dprojection[group]});
  });
}

}  // namespace jax_xsmm
