// y = epilogue(x @ kernel), and its gradients.
#pragma once

#include "base/team.h"
#include "gemm/gradient_sums.h"
#include "gemm/operand.h"

namespace jax_xsmm {

struct Dense {
  Index rows, inputs, outputs;
  Type compute;
  Pointer x;       // [rows, inputs]
  Operand kernel;  // Never in panels for the backward pass.
  Epilogue epilogue = {};
};

struct DenseGradients {
  Pointer dy;
  Pointer dx, dkernel;  // Each only if wanted. dx needs the kernel, and dkernel needs x.
  OperandGradients epilogue = {};
  bool transposes_dkernel = false;  // Whether it is [outputs, inputs].
  bool adds_to_dx = false;          // Whether dx holds a sum so far. It must then be float32.
};

void DenseForward(const Backend& backend, Team& team, const Dense& dense, Pointer y);
void DenseBackward(const Backend& backend, Team& team, const Dense& dense, const DenseGradients& gradients);

}  // namespace jax_xsmm
