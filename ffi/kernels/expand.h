// Compressed kernels: from a bitmask and the values that it marks to rows of bfloat16.
#pragma once

#include "kernels/lanes.h"

namespace jax_xsmm {
namespace {

Index CountBits(const uint16_t* masks, Index rows) {
  Fetch(masks + 1024, rows * sizeof *masks);
  Index count = 0, row = 0;
#pragma GCC unroll 4
  for (; row + 4 <= rows; row += 4) count += __builtin_popcountll(Load<uint64_t>(masks + row));
  for (; row < rows; ++row) count += __builtin_popcount(masks[row]);
  return count;
}

// For each byte of a mask, the shuffle that moves the next values to its set bits and zeroes the rest.
constexpr struct Spreads {
  alignas(16) uint8_t bytes[256][16] = {};

  constexpr Spreads() {
    for (int bits = 0; bits < 256; ++bits) {
      for (int byte = 0, next = 0; byte < 16; ++byte) bytes[bits][byte] = bits >> byte / 2 & 1 ? next++ : 0x80;
    }
  }
} kSpreads;

void ExpandPanel(const uint16_t* masks, Index rows, const uint16_t* values, uint16_t* to) {
  const uint8_t* byte = reinterpret_cast<const uint8_t*>(masks);
#pragma GCC unroll 8
  for (const uint16_t* end = to + rows * kPanel; to != end; to += 8) {
    const uint64_t bits = *byte++;
    Store(to, Shuffle(Load<SixteenBytes>(values), Load<SixteenBytes>(kSpreads.bytes[bits])));
    values += __builtin_popcountll(bits);
  }
}

}  // namespace
}  // namespace jax_xsmm
