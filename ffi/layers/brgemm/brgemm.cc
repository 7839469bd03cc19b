#include "layers/brgemm/brgemm.h"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>

#include "base/scratch.h"

namespace jax_xsmm {
namespace {

Gemm ProductOf(const Brgemm& brgemm, Type compute) {
  return {.rows = brgemm.rows,
          .columns = brgemm.columns,
          .depth = brgemm.depth,
          .batch = brgemm.batch,
          .compute = compute,
          .a = {brgemm.a, brgemm.depth, 1, brgemm.rows * brgemm.depth},
          .b = {brgemm.b, 1, brgemm.columns, brgemm.depth * brgemm.columns},
          .out = {brgemm.out, brgemm.columns}};
}

// How many terms (a - za)(b - zb) an int32 is certain to hold the sum of.
Index SafeDepth(const Brgemm& brgemm) {
  const auto reach = [](Type type, Index point) {
    const Index low = type == Type::kS8 ? -128 : 0;
    return std::max(std::abs(low - point), std::abs(low + 255 - point));
  };
  Index a = reach(brgemm.a.type, brgemm.a_zero_points[0]);
  for (Index k = 1; k < brgemm.depth * brgemm.a_zero_points.stride; ++k) {
    a = std::max(a, reach(brgemm.a.type, brgemm.a_zero_points[k]));
  }
  const Index depth = INT32_MAX / a / reach(brgemm.b.type, brgemm.b_zero_point[0]);
  if (depth == 0)
    throw std::invalid_argument("a_zero_point and b_zero_point are so large that a product overflows int32");
  return depth;
}

// The kernels multiply the bytes as they are. What the zero points change is one term for each row and one for each
// column: sum (a - za)(b - zb) = sum a b - zb sum a - sum za (b - zb). These wrap around, and the total comes out
// right.
void MultiplyIntegers(const Backend& backend, Team& team, Gemm gemm, ZeroPoints a_points, int32_t b_point) {
  constexpr Index kRows = 64, kColumns = 256;
  const uint32_t row_factor = -uint32_t(b_point) - ShiftOfB(backend, gemm.a.data.type, gemm.b.data.type);
  std::vector<uint32_t> row_terms(gemm.rows), column_terms(gemm.columns);
  team.For(row_factor ? CeilDiv(gemm.rows, kRows) : 0, [&](Index piece) {
    for (Index row = piece * kRows; row < std::min(gemm.rows, (piece + 1) * kRows); ++row) {
      row_terms[row] =
          row_factor * backend.sum_bytes({gemm.a.From(row, 0).data, gemm.a.batch_stride}, gemm.batch, gemm.depth);
    }
  });
  team.For(a_points.values ? CeilDiv(gemm.columns, kColumns) : 0, [&](Index piece) {
    const Index column = piece * kColumns, columns = std::min(kColumns, gemm.columns - column);
    uint32_t constant = 0;
    for (Index entry = 0; entry < gemm.batch; ++entry) {
      for (Index k = 0; k < gemm.depth; ++k) {
        const uint32_t point = a_points[k];
        if (point) backend.add_scaled_bytes(&column_terms[column], gemm.b.From(column, k, entry).data, -point, columns);
        constant += point * b_point;
      }
    }
    for (Index i = 0; i < columns; ++i) column_terms[column + i] += constant;
  });
  const auto then = gemm.epilogue;
  const auto epilogue = [&](SumBlock& block) {
    if (row_factor || a_points.values)
      backend.add_offsets(block.sums, &row_terms[block.row], &column_terms[block.column], block.rows, block.columns);
    then(block);
  };
  gemm.epilogue = epilogue;
  Multiply(backend, team, gemm);
}

int32_t Saturated(Index value) { return std::clamp<Index>(value, INT32_MIN, INT32_MAX); }

// Sums that may outgrow int32 are taken in pieces that cannot, and added up in 64 bits.
void MultiplyLongIntegers(const Backend& backend, Team& team, const Brgemm& brgemm, Index safe_depth) {
  const Index columns = brgemm.columns;
  const Gemm whole = ProductOf(brgemm, Type::kS32);
  std::vector<Index> totals(brgemm.rows * columns);
  const Scratch sums(brgemm.rows * columns, Type::kS32);
  const auto add = [&](SumBlock& block) {
    for (Index row = 0; row < block.rows; ++row) {
      Index* own = &totals[(block.row + row) * columns + block.column];
      for (Index i = 0; i < block.columns; ++i) own[i] += block.sums.Row(row).as<int32_t>()[i];
    }
  };
  const Index entries = std::max<Index>(safe_depth / brgemm.depth, 1);
  for (Index entry = 0; entry < brgemm.batch; entry += entries) {
    for (Index k = 0; k < brgemm.depth; k += safe_depth) {
      Gemm piece = whole;
      piece.batch = std::min(entries, brgemm.batch - entry);
      piece.depth = std::min(safe_depth, brgemm.depth - k);
      piece.a = whole.a.From(0, k, entry);
      piece.b = whole.b.From(0, k, entry);
      piece.out.origin = sums.pointer();
      piece.epilogue = add;
      ZeroPoints a_points = brgemm.a_zero_points;
      a_points.values += k * a_points.stride;
      MultiplyIntegers(backend, team, piece, a_points, brgemm.b_zero_point[0]);
    }
  }
  team.For(brgemm.rows, [&](Index row) {
    const Index* own = &totals[row * columns];
    if (brgemm.out.type == Type::kS32 && brgemm.steps.empty()) {
      int32_t* out = whole.out.Row(row).as<int32_t>();
      for (Index i = 0; i < columns; ++i) out[i] = Saturated(own[i] + brgemm.out_zero_points[i]);
      return;
    }
    SumBlock block{{{sums.as() + row * columns}}, row, 0, 1, columns};
    std::copy_n(own, columns, block.sums.origin.as<float>());
    ApplyEpilogue(backend, brgemm.steps, block);
    backend.convert(block.sums, whole.out.From(row, 0), 1, columns);
  });
}

}  // namespace

void RunBrgemm(const Backend& backend, Team& team, const Brgemm& brgemm) {
  const auto epilogue = [&](SumBlock& block) {
    for (Index row = 0; row < block.rows && brgemm.out_zero_points.values; ++row) {
      int32_t* sums = block.sums.Row(row).as<int32_t>();
      for (Index i = 0; i < block.columns; ++i)
        sums[i] = Saturated(Index{sums[i]} + brgemm.out_zero_points[block.column + i]);
    }
    ApplyEpilogue(backend, brgemm.steps, block);
  };
  const bool integer = SizeOf(brgemm.a.type) == 1;
  Gemm gemm = ProductOf(brgemm, integer ? Type::kS32 : brgemm.a.type == brgemm.b.type ? brgemm.a.type : Type::kF32);
  gemm.epilogue = epilogue;
  if (!integer) return Multiply(backend, team, gemm);
  const Index safe_depth = brgemm.depth ? SafeDepth(brgemm) : 0;
  if (brgemm.depth * brgemm.batch > safe_depth) return MultiplyLongIntegers(backend, team, brgemm, safe_depth);
  MultiplyIntegers(backend, team, gemm, brgemm.a_zero_points, brgemm.b_zero_point[0]);
}

}  // namespace jax_xsmm
