#include "gemm/epilogue.h"

#include <algorithm>

namespace jax_xsmm {

void ApplyEpilogue(const Backend& backend, std::span<const EpilogueStep> steps, SumBlock& block) {
  if (!steps.empty() && block.sums.origin.type == Type::kS32) {
    const Matrix integers = block.sums;
    block.sums.origin.type = Type::kF32;
    backend.convert(integers, block.sums, block.rows, block.columns);
  }
  for (const EpilogueStep& step : steps) {
    if (const auto* binary = std::get_if<BinaryStep>(&step)) {
      backend.combine(binary->op, block.sums, binary->factor,
                      binary->operand.From(block.row, block.column * binary->column_stride), binary->column_stride,
                      block.rows, block.columns);
    } else if (const auto& [activation, bias, kept] = std::get<ActivationStep>(step);
               activation != Activation::kNone || bias || kept) {
      backend.activate(activation, block.sums, bias ? bias + block.column : nullptr, kept.From(block.row, block.column),
                       block.rows, block.columns);
    }
  }
}

// Threads take columns, so that each owns its sums.
void BackThroughEpilogue(const Backend& backend, Team& team, Activation activation, Matrix dy, Matrix kept, Matrix dz,
                         double* dbias, Index rows, Index columns) {
  const Index width = RoundUp(CeilDiv(std::max<Index>(columns, 1), team.size()), kPanel);
  team.For(CeilDiv(columns, width), [&](Index piece) {
    const Index column = piece * width;
    backend.activation_gradient(activation, dy.From(0, column), kept.From(0, column), dz.From(0, column),
                                dbias ? dbias + column : nullptr, rows, std::min(width, columns - column));
  });
}

}  // namespace jax_xsmm
