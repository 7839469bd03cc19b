// The float32 product for a left operand that is largely zero, as ReLU leaves activations and their gradients.
//
// One row at a time meets a piece of b that stays in the first cache, and passes over its zeros. The other terms are
// added in the tile's order, so the sums have the same bits either way, bar the sign of a zero.
#pragma once

#include "kernels/dot.h"

namespace jax_xsmm {
namespace {

constexpr int kSparseVectors = 8;
constexpr Index kSparseColumns = kSparseVectors * kLanes, kMaskWords = 64;
constexpr Index kFewestSparseRows = 32, kMostSparseRows = 128, kMostMasks = 16;

// It ties with the tile at 25% of zeros on Zen 1, and at 30% on Zen 4. Cores with two multipliers of 512 bits need
// more, and four lanes have not been timed.
constexpr double kLeastZeros = kLanes == 8 ? 0.35 : kLanes == 16 ? 0.45 : 0.65;

inline const float* RowOfA(const Dot& dot, Index row) {
  return reinterpret_cast<const float*>(dot.a + row * dot.a_row);
}

// One bit for each of up to 64 words, whether it is not zero.
inline uint64_t MaskOf(const float* a, Index words) {
  uint64_t mask = 0;
  ForEachVector(Min(words, kMaskWords), [&](Index i, auto lanes) {
    mask |= uint64_t{PositiveBits(LoadFloats(a + i, lanes) != 0 ? Splat(1) : Vec{})} << i;
  });
  return mask;
}

inline bool HasEnoughZeros(const Dot& dot) {
  constexpr Index kSamples = 8;
  Index others = 0;
  for (Index i = 0; i < kSamples; ++i) {
    others += __builtin_popcountll(
        MaskOf(RowOfA(dot, i * dot.rows / kSamples) + i * (dot.words - kMaskWords) / kSamples, kMaskWords));
  }
  return others <= (1 - kLeastZeros) * kSamples * kMaskWords;
}

// Returns whether it is finite: a zero may be passed over only if it would have made no NaN. A sum that overflows
// merely raises a false alarm.
inline bool CopyPiece(const Dot& dot, Index column, Index word, Index words, Vec (*piece)[kSparseVectors]) {
  Vec sums[kSparseVectors] = {};
  for (Index k = 0; k < words; ++k) {
    const char* const b = dot.b + column / kPanel * dot.b_panel + (word + k) * dot.b_word;
#pragma GCC unroll 8
    for (int v = 0; v < kSparseVectors; ++v) {
      sums[v] += piece[k][v] = Load<Vec>(b + v * kLanes / kPanel * dot.b_panel + v * kLanes % kPanel * kWordBytes);
    }
  }
  for (int v = 1; v < kSparseVectors; ++v) sums[0] += sums[v];
  return SumOfLanes(sums[0] * 0) == 0;
}

[[gnu::noinline, gnu::flatten]] void SparseColumns(const Dot& arguments, Index column, const uint64_t* masks) {
  const Dot dot = arguments;  // A copy, which the stores cannot alias.
  alignas(64) Vec piece[kMaskWords][kSparseVectors], all_sums[kMostSparseRows][kSparseVectors];
  for (Index word = 0; word < dot.words; word += kMaskWords, masks += dot.rows) {
    const Index words = Min(kMaskWords, dot.words - word);
    const uint64_t forced = CopyPiece(dot, column, word, words, piece) ? 0 : ~uint64_t{0} >> (kMaskWords - words);
    const bool first = word == 0, last = word + words == dot.words;
    for (Index row = 0; row < dot.rows; ++row) {
      float* const c = reinterpret_cast<float*>(dot.c + row * dot.c_row) + column;
      const float* const a = RowOfA(dot, row) + word;
      if (last && dot.finish) FetchForFinish(*dot.finish, row + 1, column, kSparseColumns);
      Vec tile[1][kSparseVectors], (&sums)[kSparseVectors] = tile[0];
#pragma GCC unroll 8
      for (int v = 0; v < kSparseVectors; ++v) {
        sums[v] = !first ? all_sums[row][v] : dot.start == Start::kResume ? Load<Vec>(c + v * kLanes) : Vec{};
      }
      for (uint64_t mask = masks[row] | forced; mask; mask &= mask - 1) {
        const uint64_t k = __builtin_ctzll(mask);
        const Vec factor = Splat(a[k]);
#pragma GCC unroll 8
        for (int v = 0; v < kSparseVectors; ++v) sums[v] = Fma(factor, piece[k][v], sums[v]);
      }
      if (last && dot.start == Start::kAdd) {
#pragma GCC unroll 8
        for (int v = 0; v < kSparseVectors; ++v) sums[v] += Load<Vec>(c + v * kLanes);
      }
      if (last && dot.finish) Finish(*dot.finish, tile, row, column, Whole{});
#pragma GCC unroll 8
      for (int v = 0; v < kSparseVectors; ++v) {
        if (!last) all_sums[row][v] = sums[v];
        if (last) Store(c + v * kLanes, sums[v]);
      }
    }
  }
}

[[gnu::flatten]] inline void SparseDot(const Dot& dot, Index columns) {
  uint64_t masks[kMostMasks * kMostSparseRows];
  for (Index row = 0; row < dot.rows; ++row) {
    for (Index word = 0; word < dot.words; word += kMaskWords) {
      masks[word / kMaskWords * dot.rows + row] = MaskOf(RowOfA(dot, row) + word, dot.words - word);
    }
  }
  for (Index column = 0; column < columns; column += kSparseColumns) SparseColumns(dot, column, masks);
}

void DenseOrSparseDot(const Dot& dot) {
  const Index columns = dot.columns / kSparseColumns * kSparseColumns;
  const bool fits = columns && dot.batch == 1 && dot.rows >= kFewestSparseRows && dot.rows <= kMostSparseRows &&
                    dot.words >= kMaskWords && dot.words <= kMostMasks * kMaskWords;
  if (!fits || !HasEnoughZeros(dot)) return DotOf<F32Product>(dot);
  SparseDot(dot, columns);
  Dot rest = dot;
  rest.columns -= columns, rest.b += columns / kPanel * dot.b_panel, rest.c += columns * kWordBytes;
  const Epilogue finish = dot.finish ? dot.finish->From(0, columns) : Epilogue{};
  if (dot.finish) rest.finish = &finish;
  if (rest.columns) DotOf<F32Product>(rest);
}

constexpr DotKernel Float32Kernel() {
  DotKernel kernel = DotKernelOf<F32Product>(DotKind::kF32, Format::kF32, Format::kF32);
  kernel.run = DenseOrSparseDot, kernel.finishes = true;
  return kernel;
}

}  // namespace
}  // namespace jax_xsmm
