// Threefry-2x32 with 20 rounds (Salmon et al., 2011), which JAX makes its random bits with.
#pragma once

#include "kernels/lanes.h"

namespace jax_xsmm {
namespace {

[[gnu::flatten]] void DrawBits(const Draw& arguments) {
  constexpr int kVectors = 4;  // Each round waits for the one before, so several vectors go at once.
  constexpr int kRotations[] = {13, 15, 26, 6, 17, 29, 16, 24};
  constexpr uint32_t kParity = 0x1BD11BDA;
  const Draw draw = arguments;  // A copy, which the stores cannot alias.
  const uint32_t keys[] = {draw.key[0], draw.key[1], draw.key[0] ^ draw.key[1] ^ kParity};
  Words lane{};
  for (int i = 0; i < kLanes; ++i) lane[i] = i;

  for (Index first = 0; first < draw.count; first += kVectors * kLanes) {
    Words a[kVectors], b[kVectors];
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Words counters = lane + uint32_t(draw.counter + first + v * kLanes);
      a[v] = (draw.half ? counters : Words{}) + keys[0], b[v] = counters + uint32_t(draw.half) + keys[1];
    }
#pragma GCC unroll 20
    for (uint32_t round = 0; round < 20; ++round) {
      const uint32_t bits = kRotations[round % 8], group = round / 4 + 1;
#pragma GCC unroll 4
      for (int v = 0; v < kVectors; ++v) {
        a[v] += b[v], b[v] = (b[v] << bits | b[v] >> (32 - bits)) ^ a[v];
        if (round % 4 == 3) a[v] += keys[group % 3], b[v] += keys[(group + 1) % 3] + group;
      }
    }
#pragma GCC unroll 4
    for (int v = 0; v < kVectors; ++v) {
      const Index index = first + v * kLanes, lanes = draw.count - index;
      const auto store = [&](Index offset, Words words) {
        if (lanes >= kLanes) return Store(draw.bits + offset, words);
        if (lanes > 0) Store(draw.bits + offset, words, int(lanes));
      };
      draw.half ? (store(index, a[v]), store(index + draw.half, b[v])) : store(index, a[v] ^ b[v]);
    }
  }
}

}  // namespace
}  // namespace jax_xsmm
