// The batch-reduce GEMM kernel: a tile of sums stays in registers while a row of b and a column of a stream past.
#pragma once

#include "kernels/lanes.h"

namespace jax_xsmm {
namespace {

// A product says how one word of b meets a. It takes kSteps words of a, one in each step.
struct F32Product {
  using Sums = Vec;
  static constexpr int kSteps = 1;
  static Words Select(Words b, int) { return b; }
  static Vec Add(Vec sums, Words a, Words b) { return Fma(Vec(a), Vec(b), sums); }
};

// Pairs of bfloat16 are widened in registers, which halves the bytes that b takes in the caches.
struct F32ByBf16Product : F32Product {
  static constexpr int kSteps = 2;
  static Words Select(Words b, int step) { return step == 0 ? b << 16 : b & 0xFFFF0000; }
};

struct IntegerProduct {
  using Sums = Words;
  static constexpr int kSteps = 1;
  static Words Select(Words b, int) { return b; }
};

// Bytes are widened first, because the instruction that multiplies them directly saturates.
struct S16Product : IntegerProduct {
  static Words Add(Words sums, Words a, Words b) { return sums + MultiplyPairs(a, b); }
};

inline const uint32_t* AsWords(const char* bytes) { return reinterpret_cast<const uint32_t*>(bytes); }

inline Index ColumnOffset(const Dot& dot, Index column) {
  return column / kPanel * dot.b_panel + column % kPanel * kWordBytes;
}

// `last` counts the lanes of the last vector. One line from `ahead` on is fetched for each word of depth.
template <class Product, int kRows, int kVectors, class Lanes>
[[gnu::noinline, gnu::flatten]] void Tile(const Dot& dot, Index row, Index column, Lanes last, const char* ahead) {
  using Sums = typename Product::Sums;
  const auto load = [last](const char* from, int vector) {
    return vector == kVectors - 1 ? Load<Words>(AsWords(from), last) : Load<Words>(AsWords(from));
  };
  const Index a_row = dot.a_row, b_word = dot.b_word, b_panel = dot.b_panel, c_row = dot.c_row, words = dot.words;
  char* const c = dot.c + row * c_row + column * kWordBytes;

  Sums sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const char* own = c + r * c_row + v * sizeof(Sums);
      if (v * kLanes % kPanel == 0) __builtin_prefetch(own);
      sums[r][v] = dot.start == Start::kResume ? Sums(load(own, v)) : Sums{};
    }
  }

  Index entry = 0;
  do {
    const char* a = dot.a + entry * dot.a_batch + row * a_row;
    const char* b = dot.b + entry * dot.b_batch + ColumnOffset(dot, column);
    const char* const a_end = a + words * Product::kSteps * kWordBytes;
    const Index to_ahead = ahead ? ahead - b : 8 * b_word;
    do {
      __builtin_prefetch(b + to_ahead, 0, 2);
#pragma GCC unroll 2
      for (int step = 0; step < Product::kSteps; ++step, a += kWordBytes) {
        Words columns[kVectors];
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) {
          columns[v] = Product::Select(load(b + v * kLanes / kPanel * b_panel + v * kLanes % kPanel * 4, v), step);
        }
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) {
          const Words factor = Words{} + Load<uint32_t>(a + r * a_row);
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; ++v) sums[r][v] = Product::Add(sums[r][v], factor, columns[v]);
        }
      }
      b += b_word;
    } while (a != a_end);
  } while (++entry < dot.batch);

  const bool add = dot.start == Start::kAdd;
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      char* own = c + r * c_row + v * sizeof(Sums);
      const Sums total = add ? sums[r][v] + Sums(load(own, v)) : sums[r][v];
      if (v == kVectors - 1)
        Store(reinterpret_cast<uint32_t*>(own), total, last);
      else
        Store(own, total);
    }
  }
}

template <class Product, int kRows, int kVectors>
void LastTile(const Dot& dot, Index row, Index column) {
  const int last = dot.columns - column - (kVectors - 1) * kLanes;
  if constexpr (kVectors > 1) {
    if (last <= 0) return LastTile<Product, kRows, kVectors - 1>(dot, row, column);
  }
  Tile<Product, kRows, kVectors>(dot, row, column, last, nullptr);
}

// The tiles of one strip of rows. The first strips each fetch one panel of every tile of the next block.
template <class Product, int kRows = kTileRows>
void Strip(const Dot& dot, Index row, Index rows, Index strip) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return Strip<Product, kRows - 1>(dot, row, rows, strip);
  }
  // With few rows, it takes a wider tile to hide the latency of the additions.
  constexpr int kVectors = kRows == 1 ? 8 : kRows == 2 ? 2 * kTileVectors : kTileVectors, kWidth = kVectors * kLanes;
  const bool fetches = dot.next_b && strip * kPanel < kWidth;
  Index column = 0;
  for (; column + kWidth <= dot.columns; column += kWidth) {
    const char* ahead = fetches ? dot.next_b + ColumnOffset(dot, column + strip * kPanel) : nullptr;
    Tile<Product, kRows, kVectors>(dot, row, column, Whole{}, ahead);
  }
  if (column < dot.columns) LastTile<Product, kRows, kVectors>(dot, row, column);
}

template <class Product>
void DotOf(const Dot& dot) {
  // Strips of even height: a short last one would leave the multipliers idle.
  const Index strips = CeilDiv(dot.rows, kTileRows), height = dot.rows / strips, taller = dot.rows % strips;
  for (Index strip = 0, row = 0; strip < strips; ++strip) {
    const Index rows = height + (strip < taller);
    Strip<Product>(dot, row, rows, strip);
    row += rows;
  }
}

}  // namespace
}  // namespace jax_xsmm
