// The users' batch-reduce GEMM: zero points, and a chain of element-wise steps as its epilogue.
#pragma once

#include <vector>

#include "gemm/epilogue.h"

namespace jax_xsmm {

// One integer for all indices, or one for each. Zero if absent.
struct ZeroPoints {
  const int32_t* values = nullptr;
  Index stride = 0;

  int32_t operator[](Index index) const { return values ? values[index * stride] : 0; }
};

struct Brgemm {
  Index batch, rows, columns, depth;
  Pointer a, b, out;  // [batch, rows, depth], [batch, depth, columns] and [rows, columns].
  std::vector<EpilogueStep> steps = {};
  // For integer operands only. The output's are for an int32 result with no steps, which is exact.
  ZeroPoints a_zero_points = {}, b_zero_point = {}, out_zero_points = {};
};

void RunBrgemm(const Backend& backend, Team& team, const Brgemm& brgemm);

}  // namespace jax_xsmm
