#include "gemm/blocking.h"
#include "layers/brgemm/brgemm.h"
#include "xla/handlers.h"

namespace jax_xsmm {
namespace {

constexpr int64_t kFirstBinaryCode = 64;  // Post-ops below this are activations.

// An operand that broadcasts to [rows, columns].
struct Broadcast {
  Array array;
  Index row_stride = 0, column_stride = 0;

  Broadcast() = default;
  Broadcast(Call& call, std::string_view name, Type type, Index rows, Index columns, bool required = false) {
    const Size height, width;
    array = call.Operand(name, {type}, {height, width}, required);
    Call::Require(!array || ((height == 1 || height == rows) && (width == 1 || width == columns)), name,
                  "does not broadcast");
    row_stride = height == 1 ? 0 : Index(width), column_stride = width != 1;
  }

  BinaryStep Step(BinaryOp op, Index group, float factor = 1) const {
    return {op, {array[group], row_stride}, column_stride, factor};
  }
  ZeroPoints Points(Index group) const { return {array[group].as<int32_t>(), array ? column_stride : 0}; }
};

}  // namespace

void HandleBrgemm(Call& call) {
  const Size batch, rows, depth, columns;
  const Array a = call.Operand("a", {Type::kF32, Type::kBf16, Type::kS8, Type::kU8}, {batch, rows, depth});
  const bool integer = SizeOf(a.type()) == 1;
  const Array b = call.Operand("b", integer ? Types{Type::kS8, Type::kU8} : kFloats, {batch, depth, columns});
  const Array out = call.Result("y", {Type::kF32, Type::kBf16, Type::kS8, Type::kU8, Type::kS32}, {rows, columns});
  const Array sums = call.Result("sums", kFloat32, {rows, columns}, kOptional);
  const Broadcast alpha(call, "alpha", Type::kF32, 1, 1), c(call, "c", Type::kF32, rows, columns);
  const Broadcast beta(call, "beta", Type::kF32, 1, 1, bool(c.array));
  const Broadcast bias(call, "bias", Type::kF32, 1, columns), scale(call, "scale", Type::kF32, 1, columns);
  const Broadcast out_zero_point(call, "out_zero_point", Type::kF32, 1, columns);

  const std::span<const int64_t> codes = call.Integers("post_ops");
  std::vector<Broadcast> post_operands(codes.size());
  for (size_t i = 0; i < codes.size(); ++i) {
    const bool binary = codes[i] >= kFirstBinaryCode;
    const int64_t last = binary ? kFirstBinaryCode + int(BinaryOp::kMin) : call.backend().activations.size - 1;
    Call::Require(codes[i] >= 0 && codes[i] <= last, "post_ops", "holds an unknown code");
    if (binary) post_operands[i] = Broadcast(call, "post_op_" + std::to_string(i), Type::kF32, rows, columns, true);
  }

  Broadcast a_points, b_point, exact_out_points;
  if (integer) {
    a_points = Broadcast(call, "a_zero_point", Type::kS32, 1, depth);
    b_point = Broadcast(call, "b_zero_point", Type::kS32, 1, 1);
    const bool has_steps =
        sums || alpha.array || c.array || bias.array || scale.array || out_zero_point.array || !codes.empty();
    if (out.type() == Type::kS32 && !has_steps) {
      exact_out_points = Broadcast(call, "exact_out_zero_point", Type::kS32, 1, columns);
    }
  }

  const double work = ProductWork(rows, columns, double(depth) * batch) / (integer ? 3 : 1);
  call.ForEachGroup(work, [&](Index group, const Backend& backend, Team& team) {
    Brgemm brgemm{batch, rows, columns, depth, a[group], b[group], out[group]};
    brgemm.a_zero_points = a_points.Points(group);
    brgemm.b_zero_point = b_point.Points(group);
    brgemm.out_zero_points = exact_out_points.Points(group);
    const auto then = [&](BinaryOp op, const Broadcast& operand, float factor = 1) {
      if (operand.array && factor != 0) brgemm.steps.push_back(operand.Step(op, group, factor));
    };
    if (sums) brgemm.steps.push_back(Epilogue{.kept = {sums[group], columns}});
    then(BinaryOp::kMultiply, alpha);
    then(BinaryOp::kAdd, c, c.array ? *beta.array[group].as<float>() : 0);
    then(BinaryOp::kAdd, bias);
    then(BinaryOp::kMultiply, scale);
    for (size_t i = 0; i < codes.size(); ++i) {
      if (codes[i] < kFirstBinaryCode)
        brgemm.steps.push_back(Epilogue{.activation = ActivationOf(call, codes[i], i)});
      else
        then(BinaryOp(codes[i] - kFirstBinaryCode), post_operands[i]);
    }
    then(BinaryOp::kAdd, out_zero_point);
    RunBrgemm(backend, team, brgemm);
  });
}

}  // namespace jax_xsmm
