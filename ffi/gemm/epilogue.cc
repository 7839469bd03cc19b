#include "gemm/epilogue.h"

#include <algorithm>

#include "base/scratch.h"
#include "gemm/blocking.h"

namespace jax_xsmm {
namespace {

constexpr Index kLeastWidth = 16 * kPanel;  // Of a piece of a row that is read at the speed of a whole one.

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

void BackThroughBlock(const Backend& backend, Activation activation, Matrix dy, Matrix kept, Matrix dz, double* dbias,
                      Index rows, Index columns) {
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
  backend.activation_gradient(activation, dy, kept, dz, dbias, rows, columns);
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
  // Threads take wide pieces of the columns, so that each owns its sums, and where those are too few, rows.
  const Index width = std::max(RoundUp(CeilDiv(columns, team.size()), kPanel), kLeastWidth),
              across = CeilDiv(columns, width);
  const Index down = std::clamp<Index>(rows / 16, 1, team.size() / std::max<Index>(across, 1)),
              height = CeilDiv(rows, down);
  const Index stride = RoundUp(columns, kPanel);
  const Scratch lower(dbias ? (down - 1) * stride * sizeof(double) : 0, Type::kU8);
  team.For(across * down, [&](Index piece) {
    const Index band = piece / across, row = std::min(rows, band * height), column = piece % across * width;
    const Index count = std::min(width, columns - column);
    double* const sums = !dbias ? nullptr : (band ? lower.as<double>() + (band - 1) * stride : dbias) + column;
    if (sums && band) std::fill_n(sums, RoundUp(count, kPanel), 0);
    BackThroughBlock(backend, activation, dy.From(row, column), kept.From(row, column), dz.From(row, column), sums,
                     std::min(height, rows - row), count);
  });
  for (Index band = 1; band < down && dbias; ++band) {
    for (Index i = 0; i < columns; ++i) dbias[i] += lower.as<double>()[(band - 1) * stride + i];
  }
}

}  // namespace jax_xsmm
