// The choice of a kernel for a product.
#pragma once

#include "gemm/gemm.h"

namespace jax_xsmm {

constexpr Index kLeastInnerDepth = 32;  // For inner products to pay for adding up their lanes.

// A kernel and the formats that it is given.
struct Engine {
  const DotKernel& kernel;
  Format a, b;

  bool IsInner() const { return kernel.kind == DotKind::kInnerF32 || kernel.kind == DotKind::kInnerBf16; }
  bool ReadsAAlongRows() const { return kernel.kind == DotKind::kF32ByColumns; }
  bool ReadsPlainB() const { return kernel.kind == DotKind::kF32ByPlainBf16; }
};

Engine ChooseEngine(const Backend& backend, const Gemm& gemm);

}  // namespace jax_xsmm
