// The recurrent layers in double precision, one row and one step at a time.
#pragma once

#include "buffer.h"
#include "layers/recurrent/recurrent.h"

namespace jax_xsmm {

// In the order of the codes in exported programs.
enum class CellKind { kLstm, kGru, kGruResetBefore, kRnn };

constexpr Index GatesOf(CellKind cell) { return cell == CellKind::kLstm ? 4 : cell == CellKind::kRnn ? 1 : 3; }

struct RecurrentInputs {
  CellKind cell;
  Activation activation;
  Type compute;
  bool reverse, time_major;
  bool projected;  // Whether x is the product already, and the kernel empty.
  Index rows, steps, inputs, hidden;
  float forget_bias;
  Array x, kernel, recurrent_kernel;
  std::optional<Array> bias, recurrent_bias, initial_h, initial_c, lengths, resets, dh, dc, dfinal_h, dfinal_c;
  std::optional<Array> factors, dropout;
  Index dropouts;
};

struct RecurrentOutputs {
  Values h, c, final_h, final_c;
  Values dx, dkernel, drecurrent_kernel, dbias, drecurrent_bias, dinitial_h, dinitial_c;
};

RecurrentOutputs RecurrentOracle(const RecurrentInputs& inputs);

}  // namespace jax_xsmm
