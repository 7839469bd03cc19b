// The one loop nest around the product kernels: tasks, blocks and packing.
#pragma once

#include "gemm/gemm.h"

namespace jax_xsmm {

// Multiplies the operands as they are given. There must be rows and columns.
void RunLoopNest(const Backend& backend, Team& team, const Gemm& gemm);

}  // namespace jax_xsmm
