// The vector types of one width. The including header has defined kLanes.
#pragma once

#include "base/types.h"

namespace jax_xsmm {
namespace {

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes)));
typedef uint32_t Words __attribute__((vector_size(4 * kLanes)));
typedef uint16_t Halves __attribute__((vector_size(2 * kLanes)));
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));
typedef uint8_t SixteenBytes __attribute__((vector_size(16)));
typedef double Doubles __attribute__((vector_size(4 * kLanes)));  // Half as many lanes.

}  // namespace
}  // namespace jax_xsmm
