// What follows a product in a layer, in both directions. Kernels include this, so its functions are forced inline.
#pragma once

#include "base/types.h"

namespace jax_xsmm {

// y = activation((sums + shift) * scale + bias + residual) * gate. Any array may be absent. A shift needs a scale.
struct Epilogue {
  const float *scale = nullptr, *bias = nullptr;  // For each column.
  Matrix residual = {};
  Activation activation = Activation::kNone;
  Matrix gate = {};

  // The forward pass writes these as float32, for the backward pass to read.
  Matrix product = {};  // The shifted sums, for the scale's gradient.
  Matrix kept = {};     // The activation's input if its derivative needs that, and else its value.

  const float* shift = nullptr;  // Its gradient is the bias's times the scale.

  // Whether the gradient of the sums is another than that of y.
  [[gnu::always_inline]] bool ChangesGradient() const { return scale || activation != Activation::kNone || gate; }
  [[gnu::always_inline]] bool IsEmpty() const { return !ChangesGradient() && !bias && !residual && !product && !kept; }
  // Whether it has only a bias and an activation.
  [[gnu::always_inline]] bool IsPlain() const { return !scale && !residual && !gate && !product; }

  // For a block of every `step`th row.
  [[gnu::always_inline]] Epilogue From(Index row, Index column, Index step = 1) const {
    return {scale ? scale + column : nullptr, bias ? bias + column : nullptr,
            residual.From(row, column, step), activation,
            gate.From(row, column, step),     product.From(row, column, step),
            kept.From(row, column, step),     shift ? shift + column : nullptr};
  }
};

// The first steps, which a kernel can take while its sums are in registers, and what is left after those.
struct EpilogueParts {
  Epilogue in_registers, afterwards;
};

[[gnu::always_inline]] inline EpilogueParts InParts(const Epilogue& steps) {
  if (steps.residual && steps.residual.origin.type != Type::kF32) return {{}, steps};
  EpilogueParts parts{steps, {.gate = steps.gate, .kept = steps.kept}};
  parts.in_registers.gate = parts.in_registers.kept = {};
  if (!steps.activation.OnlyClamps() || steps.kept)
    parts.afterwards.activation = steps.activation, parts.in_registers.activation = {};
  return parts;
}

// All but dy may be absent.
struct EpilogueGradients {
  Matrix dy, dsums = {}, dresidual = {}, dgate = {};
  double *dscale = nullptr, *dbias = nullptr;  // They are added to, and padded to whole panels.

  [[gnu::always_inline]] bool IsEmpty() const { return !dsums && !dresidual && !dgate && !dscale && !dbias; }

  [[gnu::always_inline]] EpilogueGradients From(Index row, Index column) const {
    return {dy.From(row, column),
            dsums.From(row, column),
            dresidual.From(row, column),
            dgate.From(row, column),
            dscale ? dscale + column : nullptr,
            dbias ? dbias + column : nullptr};
  }
};

}  // namespace jax_xsmm
