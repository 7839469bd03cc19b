// Recurrent layers: one loop over time for each pass, whatever the cell.
#pragma once

#include <optional>

#include "base/team.h"
#include "gemm/blocking.h"
#include "gemm/operand.h"

namespace jax_xsmm {

// Sequences are [rows, steps, ...], or [steps, rows, ...] if time-major. States are float32 [rows, hidden], or
// for a projected h [rows, projected].
struct Recurrent {
  const Cell& cell;  // Of the backend that runs the layer.
  Activation activation;
  Type compute;
  bool reverse, time_major;
  Index rows, steps, inputs, hidden;
  Pointer x;
  // Never in panels for the backward pass. Without a kernel, x is the product already.
  Operand kernel, recurrent_kernel;
  // These three may be absent.
  const float* initial_h;
  const int32_t* lengths;
  const uint8_t* resets;
  // The forward pass writes these, each only if it is present, and the backward pass reads them.
  Pointer h;
  float* record;  // [steps, rows, slots * hidden], in the order that the steps are taken, and then zeros.
  const uint8_t* mask = nullptr;     // Like `resets`: the steps that are taken.
  const float* peepholes = nullptr;  // These two are present if the cell has them.
  const float* attention = nullptr;
  Operand projection = {};  // [hidden, projected], of an LSTM's h. Neither size is 0.
  Index projected = 0;
  const float* factors = nullptr;  // Like `resets`: what the states are multiplied by as they enter a step.
  // [rows, dropouts, h_size]: what the recurrent product's operand is multiplied by. One for all gates, or one for
  // each.
  const float* dropout = nullptr;
  Index dropouts = 0;

  bool HasKernel() const { return bool(kernel.data); }
  bool IsRagged() const { return lengths || mask; }
  Index At(Index row, Index time) const { return time_major ? time * rows + row : row * steps + time; }
  // How many of a phase's gates multiply the same operand.
  Index GatesAlike(const Phase& phase) const { return dropouts > 1 ? 1 : phase.gates; }
  Index h_size() const { return projected ? projected : hidden; }
  // A step or two does not pay for packing the weights.
  std::optional<Format> IfPacked(Format format) const { return steps > 2 ? std::optional(format) : std::nullopt; }
};

// All but final_h may be absent.
struct RecurrentForwardArrays {
  const float *bias, *recurrent_bias, *initial_c;
  float forget_bias;
  Pointer c;
  float *final_c, *final_h;
  // If so, the record is read, x is the tangent of the gates' sums bar the state's share, and the states are tangents.
  bool of_tangents = false;
};

// Any of these may be absent: an incoming gradient is then zero, and an outgoing one is not computed.
struct RecurrentGradients {
  Pointer dh, dc;
  const float *dfinal_h, *dfinal_c;
  Pointer dx, dkernel, drecurrent_kernel, dbias, drecurrent_bias;
  float *dinitial_h, *dinitial_c;
  Pointer dpeepholes = {}, dattention = {}, dprojection = {};
};

// What one step costs, in multiply-adds: its products, and the cell.
constexpr double StepWork(const Cell& cell, Index rows, Index hidden, Index projected) {
  const Index depth = projected ? projected + projected / cell.gates : hidden;
  return ProductWork(rows, cell.gates * hidden, depth + 48, /*weights_in_cache=*/true);
}

void RecurrentForward(const Backend& backend, Team& team, const Recurrent& layer, const RecurrentForwardArrays& arrays);
void RecurrentBackward(const Backend& backend, Team& team, const Recurrent& layer, const RecurrentGradients& gradients);

}  // namespace jax_xsmm
