#include "gemm/epilogue.h"

#include <algorithm>

#include "gemm/blocking.h"

namespace jax_xsmm {
namespace {

// How many long rows these make, each of kPanel short ones that would leave lanes empty. None if there are gaps.
Index LongRows(Index rows, Index columns, std::initializer_list<Matrix> matrices) {
  const auto gapless = [&](const Matrix& matrix) { return !matrix || matrix.stride == columns; };
  const bool short_rows = columns < kShortRow && columns != kPanel;
  return short_rows && rows >= 2 * kPanel && std::all_of(matrices.begin(), matrices.end(), gapless) ? rows / kPanel : 0;
}

Matrix Joined(Matrix matrix) { return {matrix.origin, matrix.stride * kPanel}; }

void Activate(const Backend& backend, const ActivationStep& step, const SumBlock& block) {
  if (step.activation == Activation::kNone && !step.bias && !step.kept) return;
  const float* const bias = step.bias ? step.bias + block.column : nullptr;
  const Matrix kept = step.kept.From(block.row, block.column);
  const Index columns = block.columns, long_rows = LongRows(block.rows, columns, {block.sums, kept});
  if (long_rows) {
    float biases[kPanel * kShortRow];
    for (Index i = 0; i < kPanel * columns && bias; ++i) biases[i] = i < columns ? bias[i] : biases[i - columns];
    backend.activate(step.activation, Joined(block.sums), bias ? biases : nullptr, Joined(kept), long_rows,
                     kPanel * columns);
  }
  const Index done = long_rows * kPanel;
  backend.activate(step.activation, block.sums.From(done, 0), bias, kept.From(done, 0), block.rows - done, columns);
}

}  // namespace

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
    } else {
      Activate(backend, std::get<ActivationStep>(step), block);
    }
  }
}

void BackThroughEpilogue(const Backend& backend, Team& team, Activation activation, Matrix dy, Matrix kept, Matrix dz,
                         double* dbias, Index rows, Index columns) {
  if (const Index long_rows = LongRows(rows, columns, {dy, kept, dz})) {
    double sums[kPanel * kShortRow];
    std::fill_n(sums, kPanel * columns, 0);
    backend.activation_gradient(activation, Joined(dy), Joined(kept), Joined(dz), dbias ? sums : nullptr, long_rows,
                                kPanel * columns);
    for (Index row = 0; row < kPanel && dbias; ++row) {
      for (Index column = 0; column < columns; ++column) dbias[column] += sums[row * columns + column];
    }
    const Index done = long_rows * kPanel;
    dy = dy.From(done, 0), kept = kept.From(done, 0), dz = dz.From(done, 0), rows -= done;
  }
  // Threads take columns, so that each owns its sums.
  const Index width = RoundUp(CeilDiv(std::max<Index>(columns, 1), team.size()), kPanel);
  team.For(CeilDiv(columns, width), [&](Index piece) {
    const Index column = piece * width;
    backend.activation_gradient(activation, dy.From(0, column), kept.From(0, column), dz.From(0, column),
                                dbias ? dbias + column : nullptr, rows, std::min(width, columns - column));
  });
}

}  // namespace jax_xsmm
