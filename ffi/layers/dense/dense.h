// y = activation(x @ kernel + bias), and its gradients.
#pragma once

#include "base/team.h"
#include "gemm/operand.h"

namespace jax_xsmm {

struct Dense {
  Index rows, inputs, outputs;
  Type compute;
  Activation activation;
  Pointer x;       // [rows, inputs]
  Operand kernel;  // Never in panels for the backward pass.
  Pointer kept;    // [rows, outputs]: what the derivative is a function of. Written as float32, if present.
};

struct DenseGradients {
  Pointer dy;
  Pointer dx, dkernel, dbias;       // Each only if wanted. dx needs the kernel, and dkernel needs x.
  bool transposes_dkernel = false;  // Whether it is [outputs, inputs].
};

void DenseForward(const Backend& backend, Team& team, const Dense& dense, const float* bias, Pointer y);
void DenseBackward(const Backend& backend, Team& team, const Dense& dense, const DenseGradients& gradients);

}  // namespace jax_xsmm
