// What the kernels of linear recurrences are given. A matrix's rows are steps in the order taken, so its stride may be
// negative, or 0 for what is the same at each.
#pragma once

#include "base/types.h"

namespace jax_xsmm {

constexpr Index kScanBlock = 16;  // Columns. No vector is wider.

// Forwards, state = a * state + b, and h is that state.
// Backwards, h = state + b and then state = conj(a) * h, where b is the result's gradient, and h the drive's.
struct LinearSteps {
  Index steps, width;
  bool pairs;   // Whether neighbouring columns are the parts of a complex number.
  bool clears;  // Whether a decay of 0 also forgets a state that is not finite.
  Matrix a, b, h;
  float* state;  // Padded to whole blocks, like `decay`.
  float* decay;  // If present, it is multiplied by all that the state is.
  // Backwards: da is h times the state that the forward step began with. With a stride of 0, it is added up.
  Matrix da = {}, began = {};
  Pointer last_began = {};
};

// For one block of channels: state[n] = exp(delta * a[n]) * state[n] + drive * b[n], and y = sum of state[n] * c[n].
struct SelectiveSteps {
  Index steps, width, states;
  Matrix delta, drive, b, c, resets;  // The state is 0 as it enters a step that is reset.
  const float* a;                     // [states, kScanBlock], like `state`.
  float* state;
};

struct SelectiveGradients {
  Matrix dy, ddelta, ddrive;
  float *dstate, *da;  // Like `state`. The first enters from the later steps, and the second is added to.
  // Each of these has room for [steps, states, kScanBlock]. The first two are added to, lane by lane.
  float *db, *dc, *decays, *carried;
};

struct ScanKernels {
  void (*linear)(const LinearSteps&);
  void (*linear_backward)(const LinearSteps&);
  void (*selective)(const SelectiveSteps&, Matrix y);
  void (*selective_backward)(const SelectiveSteps&, const SelectiveGradients&);
  // Ends `db` or `dc`, and zeroes its lanes.
  void (*sum_lanes)(float* lanes, Matrix sums, Index steps, Index states);
};

}  // namespace jax_xsmm
