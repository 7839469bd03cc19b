// The batch-reduce GEMM kernel: a tile of sums stays in registers while a row of b and a column of a stream past.
#pragma once

#include "kernels/finish.h"

namespace jax_xsmm {
namespace {

// A product says how one word of b meets a. It takes kSteps words of a, one in each step. Where vectors
// can be multiplied by one lane of another, AddByLane is Add with a word of a in that lane.
struct WordProduct {
  using Element = uint32_t;  // Of b, as it lies in memory.
  static constexpr int kSteps = 1;
  static constexpr bool kAlongRows = false;
  static Words Select(Words b, int) { return b; }
};

struct F32Product : WordProduct {
  using Sums = Vec;
  static Vec Add(Vec sums, Words a, Words b) { return AddProduct(sums, Vec(a), Vec(b)); }
  template <int kLane>
  static Vec AddByLane(auto sums, Words a, Words b) {
    return FmaByLane<kLane>(a, b, sums);
  }
};

// Words of a are broadcast one by one, so they need not be neighbours. That saves transposing it.
struct F32ByColumnsProduct : F32Product {
  static constexpr bool kAlongRows = true;
};

// Pairs of bfloat16 are widened in registers, which halves the bytes that b takes in the caches.
struct F32ByBf16Product : F32Product {
  static constexpr int kSteps = 2;
  static Words Select(Words b, int step) { return step == 0 ? b << 16 : b & 0xFFFF0000; }
};

// So is a plain bfloat16 matrix, where it lies, if too few rows would share its packing.
struct F32ByPlainBf16Product : F32Product {
  using Element = uint16_t;
};

struct IntegerProduct : WordProduct {
  using Sums = Words;
};

// Bytes are widened first, because the instruction that multiplies them directly saturates.
struct S16Product : IntegerProduct {
  static Words Add(Words sums, Words a, Words b) { return sums + MultiplyPairs(a, b); }
};

inline const uint32_t* AsWords(const char* bytes) { return reinterpret_cast<const uint32_t*>(bytes); }

template <class Lanes>
inline Words LoadWords(const uint32_t* from, Lanes lanes) {
  return Load<Words>(from, lanes);
}
template <class Lanes>
inline Words LoadWords(const uint16_t* bfloat16s, Lanes lanes) {
  return Words(LoadFloats(bfloat16s, lanes));
}

// `last` counts the lanes of the last vector.
template <class Product, int kRows, int kVectors, class Lanes>
[[gnu::noinline, gnu::flatten]] void Tile(const Dot& dot, Index row, Index column, Lanes last, const Ahead& ahead) {
  using Sums = typename Product::Sums;
  using Element = typename Product::Element;
  const auto load = [last](const auto* from, int vector) {
    return vector == kVectors - 1 ? LoadWords(from, last) : LoadWords(from, Whole{});
  };
  const Index a_row = Product::kAlongRows ? kWordBytes : dot.a_row,
              a_word = Product::kAlongRows ? dot.a_row : kWordBytes;
  const Index b_word = dot.b_word, b_panel = dot.b_panel, c_row = dot.c_row, words = dot.words;
  char* const c = dot.c + row * c_row + column * kWordBytes;

  for (int r = 0; r < kRows && dot.rounded; ++r) {
    const uint16_t* const own = dot.rounded.origin.as<uint16_t>() + (row + r) * dot.rounded.stride + column;
    Fetch(own, kVectors * kLanes * sizeof *own);
  }

  constexpr bool kFinishes = __is_same(Product, F32Product);
  if (kFinishes && dot.finish && (dot.finish->residual || dot.finish->product)) {
    for (int r = 0; r < kRows; ++r) FetchForFinish(*dot.finish, row + r, column, kVectors * kLanes);
  }

  Sums sums[kRows][kVectors];
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
    for (int v = 0; v < kVectors; ++v) {
      const char* own = c + r * c_row + v * sizeof(Sums);
      if (v * kLanes % kPanel == 0) Fetch<Cache::kFirst>(own);
      sums[r][v] = dot.start == Start::kResume ? Sums(load(AsWords(own), v)) : Sums{};
    }
  }

  Index entry = 0;
  do {
    const char* a = dot.a + entry * dot.a_batch + row * a_row;
    const char* b = dot.b + entry * dot.b_batch + column / kPanel * b_panel + column % kPanel * sizeof(Element);
    const auto load_columns = [&](int v) __attribute__((always_inline)) {
      return load(reinterpret_cast<const Element*>(b + v * kLanes / kPanel * b_panel) + v * kLanes % kPanel, v);
    };
    const auto multiply_word = [&]() __attribute__((always_inline)) {
#pragma GCC unroll 2
      for (int step = 0; step < Product::kSteps; ++step, a += a_word) {
        Words columns[kVectors];
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) columns[v] = Product::Select(load_columns(v), step);
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) {
          const Words factor = Words{} + Load<uint32_t>(a + r * a_row);
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; ++v) sums[r][v] = Product::Add(sums[r][v], factor, columns[v]);
        }
      }
      b += b_word;
    };
    const char* const a_end = a + words * Product::kSteps * a_word;
    if (ahead.runs) {
      LineFetcher fetch(ahead);
      while (a != a_end) fetch(), multiply_word();
      continue;
    }
    // The usual tile spends as few instructions as it can on the loop itself.
    [[maybe_unused]] const char* const end = a + words / 4 * 4 * a_word;
    constexpr bool kUsual = kRows + 1 >= kTileRows && __is_same(Lanes, Whole) && Product::kSteps == 1;
    if constexpr (kUsual && !kMultipliesByLane) {
      // A strip's first tile would wait for a, so a line of the next strip is fetched for each four words, from four
      // rows in turn.
      const Index to_next = (kRows + (column ? kRows - 4 : 0)) * a_row;
      while (a != end) {
        if (!Product::kAlongRows) Fetch(a + to_next + uintptr_t(a) / 16 % 4 * a_row);
        multiply_word(), multiply_word(), multiply_word(), multiply_word();
      }
    } else if constexpr (kUsual && !Product::kAlongRows &&
                         requires { Product::template AddByLane<0>(Sums{}, Words{}, Words{}); }) {
      for (; a != end; a += 4 * kWordBytes) {
        Words factors[kRows];
#pragma GCC unroll 8
        for (int r = 0; r < kRows; ++r) factors[r] = Load<Words>(a + r * a_row);
        const auto multiply_lane = [&]<int kLane>(Count<kLane>) __attribute__((always_inline)) {
#pragma GCC unroll 8
          for (int v = 0; v < kVectors; ++v) {
            const Words columns = load_columns(v);
#pragma GCC unroll 8
            for (int r = 0; r < kRows; ++r)
              sums[r][v] = Product::template AddByLane<kLane>(sums[r][v], factors[r], columns);
          }
          b += b_word;
        };
        multiply_lane(Count<0>{}), multiply_lane(Count<1>{}), multiply_lane(Count<2>{}), multiply_lane(Count<3>{});
      }
    }
    while (a != a_end) multiply_word();
  } while (++entry < dot.batch);

  const auto each = [&](auto body) __attribute__((always_inline)) {
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) body(sums[r][v], reinterpret_cast<uint32_t*>(c + r * c_row) + v * kLanes, v);
    }
  };
  if (dot.start == Start::kAdd) each([&](Sums& sum, uint32_t* own, int v) { sum += Sums(load(own, v)); });
  if constexpr (kFinishes) {
    if (dot.finish) Finish(*dot.finish, sums, row, column, last);
  }
  // Masked stores are slow on some cores.
  if (last == kLanes) return each([&](Sums& sum, uint32_t* own, int) { Store(own, sum); });
  each([&](Sums& sum, uint32_t* own, int v) { v == kVectors - 1 ? Store(own, sum, last) : Store(own, sum); });
}

template <class Product, int kRows, int kVectors>
void LastTile(const Dot& dot, Index row, Index column, const Ahead& ahead) {
  const int last = dot.columns - column - (kVectors - 1) * kLanes;
  if constexpr (kVectors > 1) {
    if (last <= 0) return LastTile<Product, kRows, kVectors - 1>(dot, row, column, ahead);
  }
  Tile<Product, kRows, kVectors>(dot, row, column, last, ahead);
}

constexpr Index kShallowWords = 96;

// The whole float32 tiles of a strip whose sums are so short that setting up each would take up to a fifth of the time.
// Returns the columns that it has done.
[[gnu::noinline, gnu::flatten, maybe_unused]] Index ShallowStrip(const Dot& dot, Index row) {
  constexpr Index kWidth = kTileVectors * kLanes;
  const Index a_row = dot.a_row, b_word = dot.b_word, b_panel = dot.b_panel, c_row = dot.c_row;
  const Index columns = dot.columns / kWidth * kWidth, bytes = dot.words * kWordBytes;
  const Epilogue* const finish = dot.finish;
  for (int r = 0; r < kTileRows && dot.batch == 1; ++r) Fetch(dot.a + (row + 2 * kTileRows + r) * a_row, bytes);
  for (Index column = 0; column < columns; column += kWidth) {
    char* c = dot.c + row * c_row + column * kWordBytes;
    if (finish && (finish->residual || finish->product)) {
      for (int r = 0; r < kTileRows; ++r) FetchForFinish(*finish, row + kTileRows + r, column, kWidth);
    }
    Vec sums[kTileRows][kTileVectors] = {};
    Index entry = 0;
    do {
      const char *a = dot.a + entry * dot.a_batch + row * a_row, *const end = a + bytes;
      const char* b = dot.b + entry * dot.b_batch + column / kPanel * b_panel + column % kPanel * kWordBytes;
#pragma GCC unroll 1
      do {
        Vec right[kTileVectors];
#pragma GCC unroll 8
        for (int v = 0; v < kTileVectors; ++v)
          right[v] = Load<Vec>(b + v * kLanes / kPanel * b_panel + v * kLanes % kPanel * kWordBytes);
#pragma GCC unroll 8
        for (int r = 0; r < kTileRows; ++r) {
          const Vec factor = Splat(Load<float>(a + r * a_row));
#pragma GCC unroll 8
          for (int v = 0; v < kTileVectors; ++v) sums[r][v] = AddProduct(sums[r][v], factor, right[v]);
        }
        b += b_word;
      } while ((a += kWordBytes) != end);
    } while (++entry < dot.batch);
    if (finish) Finish(*finish, sums, row, column, Whole{});
#pragma GCC unroll 8
    for (int r = 0; r < kTileRows; ++r, c += c_row) {
      asm("" : "+r"(c));  // Or GCC keeps a pointer for each vector, on the stack.
#pragma GCC unroll 8
      for (int v = 0; v < kTileVectors; ++v) Store(c + v * sizeof(Vec), sums[r][v]);
      Fetch<Cache::kFirst>(c + kTileRows * c_row, kWidth * kWordBytes);
    }
  }
  return columns;
}

template <class Product, int kRows = kTileRows>
void Strip(const Dot& dot, Index row, Index rows, Ahead& ahead) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return Strip<Product, kRows - 1>(dot, row, rows, ahead);
  }
  // With few rows, it takes a wider tile to hide the latency of the additions.
  constexpr int kVectors = kRows == 1 ? 8 : kRows == 2 ? 2 * kTileVectors : kTileVectors, kWidth = kVectors * kLanes;
  Index column = 0;
  if constexpr (__is_same(Product, F32Product) && kRows == kTileRows && !kMultipliesByLane) {
    if (dot.words * dot.batch <= kShallowWords && dot.start == Start::kZero && ahead.runs <= 0 && !dot.rounded)
      column = ShallowStrip(dot, row);
  }
  for (; column < dot.columns; column += kWidth) {
    const Ahead piece = ahead.Take(dot.words);
    if (column + kWidth > dot.columns) return LastTile<Product, kRows, kVectors>(dot, row, column, piece);
    Tile<Product, kRows, kVectors>(dot, row, column, Whole{}, piece);
  }
}

// With half a tile's columns or less, it takes more rows to hide the latency of the additions.
constexpr int kTallRows = 8;

template <int kVectors>
void TallTiles(const Dot& dot) {
  Ahead ahead = dot.ahead;
  for (Index row = 0; row < dot.rows; row += kTallRows) {
    for (Index r = 0; r < kTallRows; ++r) Fetch(dot.c + (row + 4 * kTallRows + r) * dot.c_row, kVectors * sizeof(Vec));
    Tile<F32Product, kTallRows, kVectors>(dot, row, 0, Whole{}, ahead.Take(dot.words));
  }
}

template <class Product>
void DotOf(const Dot& dot) {
  if constexpr (__is_same(Product, F32Product) && kLanes == kPanel) {
    if (dot.rows % kTallRows == 0 && dot.columns == kLanes) return TallTiles<1>(dot);
    if (dot.rows % kTallRows == 0 && dot.columns == 2 * kLanes) return TallTiles<2>(dot);
  }
  // Strips of even height: a short last one would leave the multipliers idle.
  const Index strips = CeilDiv(dot.rows, kTileRows);
  const Index height = strips == 1 ? dot.rows : dot.rows / strips, taller = dot.rows - height * strips;
  Ahead ahead = dot.ahead;
  for (Index strip = 0, row = 0; strip < strips; ++strip) {
    const Index rows = height + (strip < taller);
    Strip<Product>(dot, row, rows, ahead);
    row += rows;
  }
}

template <class Product>
constexpr DotKernel DotKernelOf(DotKind kind, Format a, Format b, Features more_needs = 0) {
  return {kind, a, b, {kTileRows, kTileVectors * kLanes}, kVectorFeatures | more_needs, DotOf<Product>};
}

}  // namespace
}  // namespace jax_xsmm
