// The batch-reduce GEMM kernel on AMX: tiles 0 to 3 hold a 2 x 2 block of sums, 4 and 5 hold a, and 6 and 7 hold b.
//
// This file is built without AVX, so that it can be tested on any x86 CPU by emulating the tile instructions. They are
// written as assembly because GCC 12's intrinsics do not tell the compiler which memory they read.
#include "kernels/backend.h"

namespace jax_xsmm {
namespace {

constexpr Index kSide = 16, kRowBytes = 64;

struct alignas(64) TileBuffer {
  char rows[kSide][kRowBytes];
};

constexpr Index Min(Index a, Index b) { return a < b ? a : b; }

template <int kTile>
void LoadTile(const void* from, Index stride) {
  asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
}

template <int kTile>
void StoreTile(void* to, Index stride) {
  asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
}

template <DotKind kKind, int kSums>
void Multiply() {
  constexpr int kA = 4 + kSums / 2, kB = 6 + kSums % 2;
  if constexpr (kKind == DotKind::kBf16) {
    asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kA), "i"(kB));
  } else if constexpr (kKind == DotKind::kUnsignedBytes) {
    asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kA), "i"(kB));
  } else {
    asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kA), "i"(kB));
  }
}

// Shapes the tiles for a strip of at most 32 rows. Those of the lower half stay unused if it is empty.
void Configure(Index rows) {
  struct alignas(64) {
    uint8_t palette = 1, reserved[15] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  } configuration;
  const Index upper = Min(rows, kSide), lower = rows - upper;
  const Index heights[] = {upper, upper, lower, lower, upper, lower, kSide, kSide};
  for (int tile = 0; tile < 8; ++tile) {
    configuration.rows[tile] = heights[tile];
    configuration.row_bytes[tile] = heights[tile] ? kRowBytes : 0;
  }
  asm volatile("ldtilecfg %0" ::"m"(configuration) : "memory");
}

void CopyRows(const char* from, Index from_stride, char* to, Index to_stride, Index rows, Index bytes) {
  for (Index row = 0; row < rows; ++row) __builtin_memcpy(to + row * to_stride, from + row * from_stride, bytes);
}

// Loads a tile of which only a corner exists in memory. The rest is zero, in both operands: 0 * NaN would be NaN.
template <int kTile>
void LoadCorner(const char* from, Index stride, Index rows, Index bytes, Index tile_rows) {
  if (rows == tile_rows && bytes == kRowBytes) return LoadTile<kTile>(from, stride);
  TileBuffer padded{};
  CopyRows(from, stride, padded.rows[0], kRowBytes, rows, bytes);
  LoadTile<kTile>(&padded, kRowBytes);
}

// One block of up to 32 x 32 sums.
template <DotKind kKind>
class Block {
 public:
  Block(const Dot& dot, Index row, Index column)
      : dot_(dot),
        row_(row),
        column_(column),
        rows_{Min(dot.rows - row, kSide), Min(dot.rows - row - kSide, kSide)},
        columns_{Min(dot.columns - column, kSide), Min(dot.columns - column - kSide, kSide)} {}

  void Run() const {
    Begin<0>(), Begin<1>(), Begin<2>(), Begin<3>();
    for (Index entry = 0; entry < dot_.batch; ++entry) {
      const char* a = dot_.a + entry * dot_.a_batch + row_ * dot_.a_row;
      const char* b = dot_.b + entry * dot_.b_batch + column_ / kPanel * dot_.b_panel;
      Index word = 0;
      for (; word + kSide <= dot_.words; word += kSide) Step(a + word * kWordBytes, b + word * dot_.b_word, kSide);
      if (word < dot_.words) Step(a + word * kWordBytes, b + word * dot_.b_word, dot_.words - word);
    }
    End<0>(), End<1>(), End<2>(), End<3>();
  }

 private:
  bool Exists(int sums) const { return rows_[sums / 2] > 0 && columns_[sums % 2] > 0; }
  char* Sums(int sums) const {
    return dot_.c + (row_ + sums / 2 * kSide) * dot_.c_row + (column_ + sums % 2 * kSide) * kWordBytes;
  }

  // Start::kAdd resumes too: the instruction already sums each 16 words apart before it adds them.
  template <int kSums>
  void Begin() const {
    if (!Exists(kSums)) return;
    const Index rows = rows_[kSums / 2];
    if (dot_.start == Start::kZero)
      asm volatile("tilezero %%tmm%c0" ::"i"(kSums));
    else
      LoadCorner<kSums>(Sums(kSums), dot_.c_row, rows, columns_[kSums % 2] * kWordBytes, rows);
  }

  // Panels are always whole, and what their padding holds ends up in sums that are not stored.
  [[gnu::always_inline]] void Step(const char* a, const char* b, Index words) const {
    LoadCorner<4>(a, dot_.a_row, rows_[0], words * kWordBytes, rows_[0]);
    LoadCorner<6>(b, dot_.b_word, words, kRowBytes, kSide);
    Multiply<kKind, 0>();
    if (Exists(1)) {
      LoadCorner<7>(b + dot_.b_panel, dot_.b_word, words, kRowBytes, kSide);
      Multiply<kKind, 1>();
    }
    if (Exists(2)) {
      LoadCorner<5>(a + kSide * dot_.a_row, dot_.a_row, rows_[1], words * kWordBytes, rows_[1]);
      Multiply<kKind, 2>();
    }
    if (Exists(3)) Multiply<kKind, 3>();
  }

  template <int kSums>
  void End() const {
    if (!Exists(kSums)) return;
    if (columns_[kSums % 2] == kSide) return StoreTile<kSums>(Sums(kSums), dot_.c_row);
    TileBuffer padded;
    StoreTile<kSums>(&padded, kRowBytes);
    CopyRows(padded.rows[0], kRowBytes, Sums(kSums), dot_.c_row, rows_[kSums / 2], columns_[kSums % 2] * kWordBytes);
  }

  const Dot dot_;
  const Index row_, column_, rows_[2], columns_[2];
};

// XLA uses tiles on the same threads, so they are configured and released in every call.
template <DotKind kKind>
void TileDot(const Dot& dot) {
  for (Index row = 0; row < dot.rows; row += 2 * kSide) {
    const Index rows = Min(dot.rows - row, 2 * kSide);
    if (row == 0 || rows < 2 * kSide) Configure(rows);
    for (Index column = 0; column < dot.columns; column += 2 * kSide) Block<kKind>(dot, row, column).Run();
  }
  asm volatile("tilerelease" ::: "memory");
}

template <DotKind kKind>
constexpr DotKernel TileKernel(Format format) {
  return {kKind, format, format, {2 * kSide, 2 * kSide}, kAmx, TileDot<kKind>, /*least_rows=*/4, /*least_words=*/8};
}

constexpr DotKernel kDots[] = {TileKernel<DotKind::kBf16>(Format::kBf16Pairs),
                               TileKernel<DotKind::kUnsignedBytes>(Format::kBytes),
                               TileKernel<DotKind::kSignedBytes>(Format::kBytes)};

}  // namespace

namespace isa {
extern constinit const InstructionSet amx = {
    .name = "amx", .needs = kAvx2 | kAvx512 | kAvx512Vnni | kAvx512Bf16 | kAmx, .dots = kDots};
}

}  // namespace jax_xsmm
