#include "kernels/simd/portable.h"
// The kernels are written over the vectors above.
#include "kernels/table.h"

constinit const jax_xsmm::Backend jax_xsmm::kPortableBackend = kTable;
