#include "epilogue_oracle.h"

namespace jax_xsmm {

EpilogueCase::EpilogueCase(Random& random, const Values& sums, Index columns, const Array& dy)
    : columns_(columns), activation_(random.AnyActivation(true)), product_(sums), dscale_(columns), dbias_(columns) {
  const auto like_y = [&] { return random.Floats(sums.size(), random.FloatType()); };
  bias_ = random.Maybe(random.Floats(columns));
  if (random.OneIn(4)) scale_ = random.Floats(columns);
  if (scale_ && random.Coin()) shift_ = random.Floats(columns);
  if (random.OneIn(4)) residual_ = like_y();
  if (random.OneIn(4)) gate_ = like_y();
  saves_ = random.Coin(), wants_dbias_ = !random.OneIn(4), wants_dscale_ = scale_ && !random.OneIn(4);
  wants_dresidual_ = residual_ && !random.OneIn(4), wants_dgate_ = gate_ && !random.OneIn(4);
  for (size_t i = 0; i < sums.size(); ++i) {
    const double scale = scale_ ? (*scale_)[i % columns] : 1, gate = gate_ ? (*gate_)[i] : 1;
    if (shift_) product_[i] += (*shift_)[i % columns];
    const double z = product_[i] * scale + (bias_ ? (*bias_)[i % columns] : 0) + (residual_ ? (*residual_)[i] : 0);
    const auto [value, slope] = Activated(activation_, z);
    const double dz = dy[i] * gate * slope;
    y.push_back(value * gate), kept_.push_back(KeepsInput(activation_) ? z : value);
    dsums.push_back(dz * scale), dresidual_.push_back(dz), dgate_.push_back(dy[i] * value);
    dbias_[i % columns] += dz, dscale_[i % columns] += dz * product_[i];
  }
}

Epilogue EpilogueCase::Forward(Memory& memory) const {
  const bool keeps = saves_ && (activation_ != Activation::kNone || gate_);
  return {memory.Input(scale_).as<float>(),
          memory.Input(bias_).as<float>(),
          {memory.Input(residual_), columns_},
          activation_,
          {memory.Input(gate_), columns_},
          {memory.OutputIf(saves_ && scale_, y.size()), columns_},
          {memory.OutputIf(keeps, y.size()), columns_},
          memory.Input(shift_).as<float>()};
}

void EpilogueCase::ExpectSaved(const Epilogue& forward, double tolerance) const {
  ExpectClose("product", forward.product.origin, product_, tolerance);
  ExpectClose("kept", forward.kept.origin, kept_, tolerance);
}

Epilogue EpilogueCase::Backward(Memory& memory) const {
  const auto saved = [&](bool needed, const Values& values) {
    return Matrix{needed ? memory.Input(Array{Type::kF32, Rounded(values, Type::kF32)}) : Pointer{}, columns_};
  };
  return {.scale = memory.Input(scale_).as<float>(),
          .activation = activation_,
          .gate = {memory.Input(gate_), columns_},
          .product = saved(wants_dscale_, product_),
          .kept = saved(activation_ != Activation::kNone || wants_dgate_, kept_)};
}

OperandGradients EpilogueCase::Gradients(Memory& memory) const {
  return {memory.OutputIf(wants_dscale_, columns_), memory.OutputIf(wants_dbias_, columns_),
          wants_dresidual_ ? memory.Output(y.size(), residual_->type) : Pointer{},
          wants_dgate_ ? memory.Output(y.size(), gate_->type) : Pointer{}};
}

void EpilogueCase::ExpectGradients(const OperandGradients& gradients, double tolerance) const {
  ExpectClose("dscale", gradients.dscale, dscale_, tolerance);
  ExpectClose("dbias", gradients.dbias, dbias_, tolerance);
  ExpectClose("dresidual", gradients.dresidual, dresidual_, tolerance);
  ExpectClose("dgate", gradients.dgate, dgate_, tolerance);
}

}  // namespace jax_xsmm
