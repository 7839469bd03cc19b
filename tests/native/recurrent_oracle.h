// The recurrent layers in double precision, one row and one step at a time.
#pragma once

#include "buffer.h"
#include "layers/recurrent.h"

namespace jax_xsmm {

struct RecurrentInputs {
  Cell cell;
  Activation activation;
  Type compute;
  bool reverse, time_major;
  Index rows, steps, inputs, hidden;
  float forget_bias;
  Array x, kernel, recurrent_kernel;
  std::optional<Array> bias, recurrent_bias, initial_h, initial_c, lengths, resets, dh, dc, dfinal_h, dfinal_c;
};

struct RecurrentOutputs {
  Values h, c, final_h, final_c;
  Values dx, dkernel, drecurrent_kernel, dbias, drecurrent_bias, dinitial_h, dinitial_c;
};

RecurrentOutputs RecurrentOracle(const RecurrentInputs& inputs);

}  // namespace jax_xsmm
