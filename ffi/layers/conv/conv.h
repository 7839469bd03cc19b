// y = activation(convolution of x with kernel + bias), and its gradients.
#pragma once

#include "base/team.h"
#include "kernels/backend.h"
#include "layers/windows/geometry.h"

namespace jax_xsmm {

struct Conv {
  Geometry geometry;
  Index groups, inputs, outputs;  // The last two are the channels of one group.
  Type compute;
  bool exact;  // Whether the products must be summed directly.
  Activation activation;
  Pointer x, kernel;  // The kernel is [places, inputs, groups * outputs].
  Pointer kept;       // Like y: what the derivative is a function of. Written as float32, if present.
};

struct ConvGradients {
  Pointer dy;
  Pointer dz;                  // Like y. With an activation, it receives the gradient of the activation's input.
  Pointer dx, dkernel, dbias;  // Each only if wanted. dx needs the kernel, and dkernel needs x.
};

void ConvForward(const Backend& backend, Team& team, const Conv& conv, const float* bias, Pointer y);
void ConvBackward(const Backend& backend, Team& team, const Conv& conv, const ConvGradients& gradients);

// What a pass costs if summed directly, in multiply-adds.
double ConvWork(const Conv& conv);

}  // namespace jax_xsmm
