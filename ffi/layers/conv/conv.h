// y = epilogue(convolution of x with kernel), and its gradients.
#pragma once

#include "base/team.h"
#include "gemm/gradient_sums.h"
#include "gemm/operand.h"
#include "layers/windows/geometry.h"

namespace jax_xsmm {

struct Conv {
  Geometry geometry;
  Index groups, inputs, outputs;  // The last two are the channels of one group.
  Type compute;
  bool exact;                   // Whether the products must be summed directly.
  Pointer x = {}, kernel = {};  // The kernel is [places, inputs, groups * outputs].
  Epilogue epilogue = {};       // Its rows are pixels.
  // Only the forward pass takes these two, and only with one group.
  Operand panels = {};             // The kernel again, packed, if the layer MayHavePanels.
  const float* x_scale = nullptr;  // [batch, inputs], by which a float32 pointwise layer first multiplies x.

  bool MayHavePanels(Type type) const;
};

struct ConvGradients {
  Pointer dy;
  Pointer dz;           // Like y. If the epilogue changes the gradient, it receives that of the sums.
  Pointer dx, dkernel;  // Each only if wanted. dx needs the kernel, and dkernel needs x.
  OperandGradients epilogue = {};
};

void ConvForward(const Backend& backend, Team& team, const Conv& conv, Pointer y);
void ConvBackward(const Backend& backend, Team& team, const Conv& conv, const ConvGradients& gradients);

// What a pass costs if summed directly, in multiply-adds.
double ConvWork(const Conv& conv);

}  // namespace jax_xsmm
