#include "kernels/simd/avx2.h"
// The kernels are written over the vectors above.
#include "kernels/table.h"

constinit const jax_xsmm::Backend jax_xsmm::kAvx2Backend = kTable;
