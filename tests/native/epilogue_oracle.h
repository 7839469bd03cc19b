// A random epilogue on given sums, with what both passes should make of it.
#pragma once

#include "gemm/gradient_sums.h"
#include "harness.h"

namespace jax_xsmm {

class EpilogueCase {
 public:
  EpilogueCase(Random& random, const Values& sums, Index columns, const Array& dy);

  Epilogue Forward(Memory& memory) const;
  void ExpectSaved(const Epilogue& forward, double tolerance) const;

  Epilogue Backward(Memory& memory) const;
  OperandGradients Gradients(Memory& memory) const;
  void ExpectGradients(const OperandGradients& gradients, double tolerance) const;

  // Whether dsums holds only elements of dy, and zeros.
  bool OnlyMasks() const { return !scale_ && !gate_ && activation_ <= Activation::kRelu; }

  Values y, dsums;

 private:
  const Index columns_;
  const Activation activation_;
  std::optional<Array> shift_, scale_, bias_, residual_, gate_;
  bool saves_, wants_dscale_, wants_dbias_, wants_dresidual_, wants_dgate_;
  Values product_, kept_, dscale_, dbias_, dresidual_, dgate_;
};

}  // namespace jax_xsmm
