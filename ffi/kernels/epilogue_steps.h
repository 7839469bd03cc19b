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

  // The first steps, which a kernel can take while its sums are in registers, and what is left after those.
  [[gnu::always_inline]] Epilogue InRegisters() const {
    if (residual && residual.origin.type != Type::kF32) return {};
    return {.scale = scale,
            .bias = bias,
            .residual = residual,
            .activation = activation.OnlyClamps() && !kept ? activation : Activation(),
            .product = product,
            .shift = shift};
  }
  [[gnu::always_inline]] Epilogue AfterRegisters() const {
    if (residual && residual.origin.type != Type::kF32) return *this;
    return {.activation = activation.OnlyClamps() && !kept ? Activation() : activation, .gate = gate, .kept = kept};
  }

  // For a block of every `step`th row.
  [[gnu::always_inline]] Epilogue From(Index row, Index column, Index step = 1) const {
    return {scale ? scale + column : nullptr, bias ? bias + column : nullptr,
            residual.From(row, column, step), activation,
            gate.From(row, column, step),     product.From(row, column, step),
            kept.From(row, column, step),     shift ? shift + column : nullptr};
  }
};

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
