// The element-wise work that layers fuse into their products, in both directions.
#pragma once

#include <span>
#include <variant>

#include "gemm/gemm.h"

namespace jax_xsmm {

// values = op(values, factor * operand), with a float32 operand whose strides are 0 where it is broadcast.
struct BinaryStep {
  BinaryOp op;
  Matrix operand;
  Index column_stride;
  float factor = 1;
};

using EpilogueStep = std::variant<Epilogue, BinaryStep>;

// The arrays are those of the whole product, of which the block is a part.
void ApplyEpilogue(const Backend& backend, const Epilogue& epilogue, const SumBlock& block);

// Takes the steps in order. If there are any, integer sums become float32 first.
void ApplyEpilogue(const Backend& backend, std::span<const EpilogueStep> steps, SumBlock& block);

void BackThroughEpilogue(const Backend& backend, Team& team, const Epilogue& epilogue,
                         const EpilogueGradients& gradients, Index rows, Index columns);

}  // namespace jax_xsmm
