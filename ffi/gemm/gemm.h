// Batch-reduce GEMM: the one way to the product kernels.
#pragma once

#include <span>

#include "base/function_ref.h"
#include "base/team.h"
#include "gemm/operand.h"

namespace jax_xsmm {

// A block of finished sums, still in cache: float32, or int32 for integer operands.
struct SumBlock {
  Matrix sums;
  Index row, column, rows, columns;
};

// out[rows, columns] = sum over i < batch of a_i[rows, depth] * b_i[depth, columns].
struct Gemm {
  Index rows, columns, depth, batch = 1;
  Type compute;  // float32, bfloat16, or int32 for operands that are bytes.
  Operand a, b;
  Matrix out;  // Sums are converted to its type last. Unless they start from zero, it must have theirs.
  Start start = Start::kZero;
  FunctionRef<void(SumBlock&)> epilogue = {};  // Works in place, and says so in the block if it changes the type.
  std::span<const char> needed_next = {};      // Fetched into cache meanwhile.
  Index run = 0;                    // If given, the depth is summed this much at a time, and those sums are added up.
  const Epilogue* steps = nullptr;  // A layer's, which come before `epilogue` and are partly taken in registers.
};

void Multiply(const Backend& backend, Team& team, const Gemm& gemm);

// For a block that is already cut to fit the caches, so there is no plan and no packing. Either a runs along a
// depth of whole words and b is in panels of its type, or the elements of both are words and neither runs along it.
// Its `steps`, if any, are only those that can be taken in registers.
void MultiplyBlock(const Backend& backend, const Gemm& gemm);

// The kernel for the latter, or null unless there is one as fast as the usual kernel of this type.
const DotKernel* KernelByColumns(const Backend& backend, Type compute);

// A byte product fixes the signedness of b by that of a, so Multiply reads every element of b as this much more.
int ShiftOfB(const Backend& backend, Type a, Type b);

}  // namespace jax_xsmm
