// The element-wise work that layers fuse into their products, in both directions.
#pragma once

#include <span>
#include <variant>

#include "gemm/gemm.h"

namespace jax_xsmm {

// values = activation(values + bias). `kept` receives what the derivative is a function of. Either may be absent.
struct ActivationStep {
  Activation activation;
  const float* bias = nullptr;
  Matrix kept = {};
};

// values = op(values, factor * operand), with a float32 operand whose strides are 0 where it is broadcast.
struct BinaryStep {
  BinaryOp op;
  Matrix operand;
  Index column_stride;
  float factor = 1;
};

using EpilogueStep = std::variant<ActivationStep, BinaryStep>;

// Takes the steps in order. If there are any, integer sums become float32 first.
void ApplyEpilogue(const Backend& backend, std::span<const EpilogueStep> steps, SumBlock& block);

// dz = dy * derivative(kept), and dbias += its column sums. Either may be absent.
void BackThroughEpilogue(const Backend& backend, Team& team, Activation activation, Matrix dy, Matrix kept, Matrix dz,
                         double* dbias, Index rows, Index columns);

}  // namespace jax_xsmm
