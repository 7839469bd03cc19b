#include "gemm/epilogue.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/scratch.h"
#include "gemm/blocking.h"

namespace jax_xsmm {
namespace {

// How many long rows these make, each of kPanel short ones that would leave lanes empty. None if there are gaps.
Index LongRows(Index rows, Index columns, std::initializer_list<Matrix> matrices) {
  const auto gapless = [&](const Matrix& matrix) { return !matrix || matrix.stride == columns; };
  const bool short_rows = columns < kShortRow && columns != kPanel;
  return short_rows && rows >= 2 * kPanel && std::all_of(matrices.begin(), matrices.end(), gapless) ? rows / kPanel : 0;
}

// An epilogue for long rows.
class Joined {
 public:
  Joined(const Epilogue& epilogue, Index columns) : steps(epilogue.From(0, 0, kPanel)) {
    for (auto [row, repeated] :
         {std::pair{&steps.shift, shifts_}, std::pair{&steps.scale, scales_}, std::pair{&steps.bias, biases_}}) {
      for (Index i = 0; i < kPanel && *row; ++i) std::copy_n(*row, columns, repeated + i * columns);
      if (*row) *row = repeated;
    }
  }

  Epilogue steps;

 private:
  float shifts_[kPanel * kShortRow], scales_[kPanel * kShortRow], biases_[kPanel * kShortRow];
};

void BackThroughBlock(const Backend& backend, const Epilogue& steps, const EpilogueGradients& to, Index rows,
                      Index columns) {
  const Index long_rows =
      LongRows(rows, columns, {to.dy, to.dsums, to.dresidual, to.dgate, steps.gate, steps.product, steps.kept});
  if (long_rows) {
    double dscale[kPanel * kShortRow], dbias[kPanel * kShortRow];
    std::fill_n(dscale, to.dscale ? kPanel * columns : 0, 0), std::fill_n(dbias, to.dbias ? kPanel * columns : 0, 0);
    const auto joined = [](Matrix matrix) { return matrix.From(0, 0, kPanel); };
    backend.epilogue_gradient(Joined(steps, columns).steps,
                              {joined(to.dy), joined(to.dsums), joined(to.dresidual), joined(to.dgate),
                               to.dscale ? dscale : nullptr, to.dbias ? dbias : nullptr},
                              long_rows, kPanel * columns);
    for (const auto& [total, sums] : {std::pair{to.dscale, dscale}, std::pair{to.dbias, dbias}}) {
      for (Index row = 0; row < kPanel && total; ++row) {
        for (Index column = 0; column < columns; ++column) total[column] += sums[row * columns + column];
      }
    }
  }
  const Index done = long_rows * kPanel;
  backend.epilogue_gradient(steps.From(done, 0), to.From(done, 0), rows - done, columns);
}

}  // namespace

void ApplyEpilogue(const Backend& backend, const Epilogue& epilogue, const SumBlock& block) {
  if (epilogue.IsEmpty()) return;
  const Epilogue steps = epilogue.From(block.row, block.column);
  const Index long_rows =
      LongRows(block.rows, block.columns, {block.sums, steps.residual, steps.gate, steps.product, steps.kept});
  if (long_rows) {
    backend.epilogue(Joined(steps, block.columns).steps, block.sums.From(0, 0, kPanel), long_rows,
                     kPanel * block.columns);
  }
  const Index done = long_rows * kPanel;
  backend.epilogue(steps.From(done, 0), block.sums.From(done, 0), block.rows - done, block.columns);
}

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
      ApplyEpilogue(backend, std::get<Epilogue>(step), block);
    }
  }
}

void BackThroughEpilogue(const Backend& backend, Team& team, const Epilogue& epilogue,
                         const EpilogueGradients& gradients, Index rows, Index columns) {
  if (gradients.IsEmpty()) return;
  // Threads take wide pieces of the columns, so that each owns its sums, and where those are too few, bands of rows.
  const Index width = std::max(RoundUp(CeilDiv(columns, team.size()), kPanel), kLeastWidth),
              across = CeilDiv(columns, width);
  const Index down = std::clamp<Index>(rows / kLeastBand, 1, team.size() / std::max<Index>(across, 1)),
              height = CeilDiv(rows, down);
  const Index stride = RoundUp(columns, kPanel);
  const Scratch buffer(2 * (down - 1) * stride * sizeof(double), Type::kU8);
  // The sums of the bands after the first.
  const auto lower = [&](Index band, int which) { return buffer.as<double>() + (2 * (band - 1) + which) * stride; };
  team.For(across * down, [&](Index piece) {
    const Index band = piece / across, row = std::min(rows, band * height), column = piece % across * width;
    const Index count = std::min(width, columns - column);
    EpilogueGradients own = gradients.From(row, column);
    for (int which = 0; double** sums : {&own.dscale, &own.dbias}) {
      if (band && *sums) std::fill_n(*sums = lower(band, which) + column, RoundUp(count, kPanel), 0);
      ++which;
    }
    BackThroughBlock(backend, epilogue.From(row, column), own, std::min(height, rows - row), count);
  });
  for (int which = 0; double* total : {gradients.dscale, gradients.dbias}) {
    for (Index band = 1; band < down && total; ++band) {
      std::transform(total, total + columns, lower(band, which), total, std::plus());
    }
    ++which;
  }
}

}  // namespace jax_xsmm
