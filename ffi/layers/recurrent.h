// Recurrent layers: one loop over time for each pass, whatever the cell.
#pragma once

#include "base/team.h"
#include "layers/operand.h"

namespace jax_xsmm {

struct CellShape {
  Index gates;
  Index slots;  // Vectors that a step records for the backward pass.
};

constexpr CellShape ShapeOf(Cell cell) {
  constexpr CellShape kShapes[] = {{4, 5}, {3, 5}, {3, 4}, {1, 1}};
  return kShapes[static_cast<int>(cell)];
}

// Sequences are [rows, steps, ...], or [steps, rows, ...] if time-major. States are float32 [rows, hidden].
struct Recurrent {
  Cell cell;
  Activation activation;
  Type compute;
  bool reverse, time_major;
  Index rows, steps, inputs, hidden;
  Pointer x;
  Operand kernel, recurrent_kernel;  // Never in panels for the backward pass.
  // These three may be absent.
  const float* initial_h;
  const int32_t* lengths;
  const uint8_t* resets;
  // The forward pass writes these, the record only if it is present, and the backward pass reads them.
  Pointer h;
  float* record;  // [steps, rows, slots * hidden], in the order that the steps are taken.
};

// All but final_h may be absent.
struct RecurrentForwardArrays {
  const float *bias, *recurrent_bias, *initial_c;
  float forget_bias;
  Pointer c;
  float *final_c, *final_h;
};

// Any of these may be absent: an incoming gradient is then zero, and an outgoing one is not computed.
struct RecurrentGradients {
  Pointer dh, dc;
  const float *dfinal_h, *dfinal_c;
  Pointer dx, dkernel, drecurrent_kernel, dbias, drecurrent_bias;
  float *dinitial_h, *dinitial_c;
};

void RecurrentForward(const Backend& backend, Team& team, const Recurrent& layer, const RecurrentForwardArrays& arrays);
void RecurrentBackward(const Backend& backend, Team& team, const Recurrent& layer, const RecurrentGradients& gradients);

}  // namespace jax_xsmm
