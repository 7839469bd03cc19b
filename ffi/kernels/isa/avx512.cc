#include "kernels/simd/avx512.h"
// The kernels are written over the vectors above.
#include "kernels/table.h"

constinit const jax_xsmm::Backend jax_xsmm::kAvx512Backend = kTable;
