// Linear recurrences over whole sequences. Any result, and any array that the comments call optional, may be absent.
#pragma once

#include "base/team.h"
#include "kernels/backend.h"

namespace jax_xsmm {

// h[t] = a[t] * h[t - 1] + b[t], where b and h are [examples, steps, width].
struct LinearScan {
  Index examples, steps, width;
  bool varies;  // Whether `a` and its gradient have steps. If not, the gradient is float32.
  bool reverse, pairs, clears;
  Pointer a;
  const float* initial;  // [examples, width], optional.
};

struct LinearScanGradients {
  Pointer h, dh, da, db;
  float* dinitial;
};

void LinearScanForward(const Backend& backend, Team& team, const LinearScan& scan, Pointer b, Pointer h);
void LinearScanBackward(const Backend& backend, Team& team, const LinearScan& scan,
                        const LinearScanGradients& gradients);

// h[t] = exp(delta[t] * a) * h[t - 1] + drive[t] * b[t], and y[t] = h[t] . c[t], all in float32.
struct SelectiveScan {
  Index examples, steps, channels, states;
  bool reverse;
  Pointer delta, drive;  // [examples, steps, channels], like y.
  Pointer b, c;          // [examples, steps, states].
  Pointer resets;        // [examples, steps], optional.
  Pointer a, initial;    // [examples, channels, states]. The second is optional.
};

struct SelectiveScanGradients {
  Pointer dy, dfinal;  // The second is optional.
  Pointer ddelta, ddrive, db, dc, da, dinitial;
};

void SelectiveScanForward(const Backend& backend, Team& team, const SelectiveScan& scan, Pointer y, Pointer final);
void SelectiveScanBackward(const Backend& backend, Team& team, const SelectiveScan& scan,
                           const SelectiveScanGradients& gradients);

// One example's [steps, width], from a step and a column on, in the order that the steps are taken.
inline Matrix StepsOf(Pointer array, Index example, Index steps, Index width, bool reverse, Index step, Index column) {
  return Matrix{array + example * steps * width, width}.From(reverse ? steps - 1 - step : step, column,
                                                             reverse ? -1 : 1);
}

}  // namespace jax_xsmm
