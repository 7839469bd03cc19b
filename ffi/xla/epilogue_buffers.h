// The buffers of a layer's epilogue, in either pass.
#pragma once

#include "gemm/gradient_sums.h"
#include "xla/handlers.h"

namespace jax_xsmm {

class EpilogueBuffers {
 public:
  // like_y(name, is_result, required, types) claims a buffer that is shaped like y.
  EpilogueBuffers(Call& call, bool is_forward, const Size& columns, auto like_y)
      : activation_(ActivationOf(call)),
        scale_(call.Operand("scale", kFloat32, {columns}, kOptional)),
        gate_(like_y("gate", false, kOptional, kFloats)) {
    const bool activates = activation_ != Activation::kNone;
    if (is_forward) {
      bias_ = call.Operand("bias", kFloat32, {columns}, kOptional);
      residual_ = like_y("residual", false, kOptional, kFloats);
      if (scale_) shift_ = call.Operand("shift", kFloat32, {columns}, kOptional);
      if (scale_) product_ = like_y("product", true, kOptional, kFloat32);
      if (activates || gate_) kept_ = like_y("kept", true, kOptional, kFloat32);
    } else {
      if (scale_) dscale_ = call.Result("dscale", kFloat32, {columns}, kOptional);
      dbias_ = call.Result("dbias", kFloat32, {columns}, kOptional);
      dresidual_ = like_y("dresidual", true, kOptional, kFloats);
      if (gate_) dgate_ = like_y("dgate", true, kOptional, kFloats);
      if (dscale_) product_ = like_y("product", false, true, kFloat32);
      if (activates || dgate_) kept_ = like_y("kept", false, true, kFloats);
    }
    columns_ = columns;
  }

  bool ChangesGradient() const { return scale_ || activation_ != Activation::kNone || gate_; }
  // Whether neighbouring groups, bar their bias, can go through it as one long row.
  bool JoinsGroups() const { return !scale_ && !residual_.IsShared() && !gate_.IsShared(); }
  const Array& bias() const { return bias_; }
  const Array& kept() const { return kept_; }

  Epilogue operator[](Index group) const {
    const auto matrix = [&](const Array& array) { return Matrix{array[group], columns_}; };
    return {scale_[group].as<float>(),
            bias_[group].as<float>(),
            matrix(residual_),
            activation_,
            matrix(gate_),
            matrix(product_),
            matrix(kept_),
            shift_[group].as<float>()};
  }
  OperandGradients Gradients(Index group) const {
    return {dscale_[group], dbias_[group], dresidual_[group], dgate_[group]};
  }

 private:
  const Activation activation_;
  Array scale_, gate_, shift_, bias_, residual_, product_, kept_, dscale_, dbias_, dresidual_, dgate_;
  Index columns_;
};

}  // namespace jax_xsmm
