#include "gemm/epilogue.h"

#include <algorithm>
#include <functional>
#include <utility>

#include "base/scratch.h"
#include "gemm/blocking.h"

namespace jax_xsmm {
namespace {

constexpr Index kLongestRow = kPanel * kShortRow;

// How many short rows, which would leave lanes empty or loops short, make one long row of whole vectors. 0 if there are
// gaps.
Index RowsToJoin(Index rows, Index columns, std::initializer_list<Matrix> matrices) {
  const auto gapless = [&](const Matrix& matrix) { return !matrix || matrix.stride == columns; };
  if (columns >= kShortRow || rows < 2 * kPanel || !std::all_of(matrices.begin(), matrices.end(), gapless)) return 0;
  return kPanel * std::clamp<Index>(rows / (8 * kPanel), 1, std::max<Index>(kPanel / (columns + 1), 1));
}

// An epilogue for long rows.
class Joined {
 public:
  Joined(const Epilogue& epilogue, Index joined, Index columns) : steps(epilogue.From(0, 0, joined)) {
    for (auto [row, repeated] :
         {std::pair{&steps.shift, shifts_}, std::pair{&steps.scale, scales_}, std::pair{&steps.bias, biases_}}) {
      if (!*row) continue;
      std::copy_n(*row, columns, repeated);
      for (Index done = columns; done < joined * columns; done *= 2)
        std::copy_n(repeated, std::min(done, joined * columns - done), repeated + done);
      *row = repeated;
    }
  }

  Epilogue steps;

 private:
  float shifts_[kLongestRow], scales_[kLongestRow], biases_[kLongestRow];
};

void BackThroughBlock(const Backend& backend, const Epilogue& steps, const EpilogueGradients& to, Index rows,
                      Index columns) {
  const Index joined =
      RowsToJoin(rows, columns, {to.dy, to.dsums, to.dresidual, to.dgate, steps.gate, steps.product, steps.kept});
  if (joined) {
    double dscale[kLongestRow], dbias[kLongestRow];
    std::fill_n(dscale, to.dscale ? joined * columns : 0, 0), std::fill_n(dbias, to.dbias ? joined * columns : 0, 0);
    const auto join = [&](Matrix matrix) { return matrix.From(0, 0, joined); };
    const Joined long_rows(steps, joined, columns);
    const EpilogueGradients to_long_rows{join(to.dy),
                                         join(to.dsums),
                                         join(to.dresidual),
                                         join(to.dgate),
                                         to.dscale ? dscale : nullptr,
                                         to.dbias ? dbias : nullptr};
    // A lone column's gradient is one number, which may nearly cancel. Row by row, the kernel sums in float64 alone.
    const Index band = columns == 1 ? 1 : rows / joined;
    for (Index row = 0; row < rows / joined; row += band) {
      backend.epilogue_gradient(long_rows.steps.From(row, 0), to_long_rows.From(row, 0), band, joined * columns);
    }
    for (const auto& [total, sums] : {std::pair{to.dscale, dscale}, std::pair{to.dbias, dbias}}) {
      for (Index row = 0; row < joined && total; ++row) {
        for (Index column = 0; column < columns; ++column) total[column] += sums[row * columns + column];
      }
    }
  }
  const Index done = joined ? rows / joined * joined : 0;
  backend.epilogue_gradient(steps.From(done, 0), to.From(done, 0), rows - done, columns);
}

}  // namespace

void ApplyEpilogue(const Backend& backend, const Epilogue& epilogue, const SumBlock& block) {
  if (epilogue.IsEmpty()) return;
  const Epilogue steps = epilogue.From(block.row, block.column);
  // Ever shorter rows take what is left over.
  for (Index done = 0; done < block.rows;) {
    const Epilogue rest = steps.From(done, 0);
    const Index rows = block.rows - done;
    const Index joined =
        RowsToJoin(rows, block.columns, {block.sums, rest.residual, rest.gate, rest.product, rest.kept});
    if (!joined) return backend.epilogue(rest, block.sums.From(done, 0), rows, block.columns);
    backend.epilogue(Joined(rest, joined, block.columns).steps, block.sums.From(done, 0, joined), rows / joined,
                     joined * block.columns);
    done += rows / joined * joined;
  }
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
