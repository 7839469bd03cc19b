// The batch-reduce GEMM kernel on AMX: tiles 0 to 3 hold a 2 x 2 block of sums, 4 and 5 hold a, and 6 and 7 hold b.
//
// `Unit` supplies the tile instructions, so that a benchmark can leave them out.
#pragma once

#include "kernels/product.h"

namespace jax_xsmm {
namespace {

constexpr Index kSide = 16, kRowBytes = 64;

struct alignas(64) TileBuffer {
  char rows[kSide][kRowBytes];
};

struct alignas(64) TileShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t row_bytes[16] = {};
  uint8_t rows[16] = {};
};

constexpr Index Min(Index a, Index b) { return a < b ? a : b; }

// For a strip of at most 32 rows. The tiles of its lower half stay unused if that is empty.
inline TileShapes ShapesFor(Index rows) {
  TileShapes shapes;
  const Index upper = Min(rows, kSide), lower = rows - upper;
  const Index heights[] = {upper, upper, lower, lower, upper, lower, kSide, kSide};
  for (int tile = 0; tile < 8; ++tile) {
    shapes.rows[tile] = heights[tile];
    shapes.row_bytes[tile] = heights[tile] ? kRowBytes : 0;
  }
  return shapes;
}

inline void CopyRows(const char* from, Index from_stride, char* to, Index to_stride, Index rows, Index bytes) {
  for (Index row = 0; row < rows; ++row) __builtin_memcpy(to + row * to_stride, from + row * from_stride, bytes);
}

// The words of depth after the last whole tile. The rest is zero in both operands, since 0 * NaN would be NaN.
struct Tails {
  TileBuffer a[2], b[2];
};

// One block of up to 32 x 32 sums.
template <class Unit, DotKind kKind>
class Block {
 public:
  Block(const Dot& dot, Index row, Index column)
      : dot_(dot),
        row_(row),
        column_(column),
        rows_{Min(dot.rows - row, kSide), Min(dot.rows - row - kSide, kSide)},
        columns_{Min(dot.columns - column, kSide), Min(dot.columns - column - kSide, kSide)} {}

  void Run(Tails& tails, const Ahead& ahead) const {
    LineFetcher fetch(ahead);
    const Index whole = dot_.words / kSide * kSide;
    const Index rows = rows_[0] + (rows_[1] > 0 ? rows_[1] : 0), rows_in_step = CeilDiv(rows, whole / kSide + !whole);
    Index fetched = dot_.rounded ? 0 : rows;
    Begin<0>(), Begin<1>(), Begin<2>(), Begin<3>();
    for (Index entry = 0; entry < dot_.batch; ++entry) {
      const char* a = dot_.a + entry * dot_.a_batch + row_ * dot_.a_row;
      const char* b = dot_.b + entry * dot_.b_batch + column_ / kPanel * dot_.b_panel;
      // First, so that the stores have landed when the tiles read them.
      if (whole < dot_.words) CopyTails(a + whole * kWordBytes, b + whole * dot_.b_word, dot_.words - whole, tails);
      for (Index word = 0; word < whole; word += kSide) {
        Step(a + word * kWordBytes, dot_.a_row, b + word * dot_.b_word, dot_.b_word, dot_.b_panel);
        // A little in each step, since a burst of fetches would hold up the loads of tiles.
        for (Index i = 0; i < kSide && ahead.runs; ++i) fetch();
        for (const Index end = Min(rows, fetched + rows_in_step); fetched < end; ++fetched) {
          Fetch(dot_.rounded.origin.as<uint16_t>() + (row_ + fetched) * dot_.rounded.stride + column_);
        }
      }
      if (whole < dot_.words) Step(tails.a[0].rows[0], kRowBytes, tails.b[0].rows[0], kRowBytes, sizeof(TileBuffer));
    }
    End<0>(), End<1>(), End<2>(), End<3>();
  }

 private:
  bool Exists(int sums) const { return rows_[sums / 2] > 0 && columns_[sums % 2] > 0; }
  char* Sums(int sums) const {
    return dot_.c + (row_ + sums / 2 * kSide) * dot_.c_row + (column_ + sums % 2 * kSide) * kWordBytes;
  }

  // The blocks of a strip share the tail of a, unless there is one for each entry of a batch.
  void CopyTails(const char* a, const char* b, Index words, Tails& tails) const {
    for (int half = 0; half < 2; ++half) {
      if (rows_[half] > 0 && (column_ == 0 || dot_.batch > 1)) {
        CopyRows(a + half * kSide * dot_.a_row, dot_.a_row, tails.a[half].rows[0], kRowBytes, rows_[half],
                 words * kWordBytes);
      }
      if (columns_[half] > 0)
        CopyRows(b + half * dot_.b_panel, dot_.b_word, tails.b[half].rows[0], kRowBytes, words, kRowBytes);
    }
  }

  // Start::kAdd resumes too: the instruction already sums each 16 words apart before it adds them.
  template <int kSums>
  void Begin() const {
    if (!Exists(kSums)) return;
    if (dot_.start == Start::kZero) return Unit::template Zero<kSums>();
    if (columns_[kSums % 2] == kSide) return Unit::template Load<kSums>(Sums(kSums), dot_.c_row);
    TileBuffer padded{};
    CopyRows(Sums(kSums), dot_.c_row, padded.rows[0], kRowBytes, rows_[kSums / 2], columns_[kSums % 2] * kWordBytes);
    Unit::template Load<kSums>(&padded, kRowBytes);
  }

  // Panels are always whole, and what their padding holds ends up in sums that are not stored.
  [[gnu::always_inline]] void Step(const char* a, Index a_row, const char* b, Index b_word, Index b_panel) const {
    Unit::template Load<4>(a, a_row);
    Unit::template Load<6>(b, b_word);
    Unit::template Multiply<kKind, 0, 4, 6>();
    if (Exists(1)) {
      Unit::template Load<7>(b + b_panel, b_word);
      Unit::template Multiply<kKind, 1, 4, 7>();
    }
    if (Exists(2)) {
      Unit::template Load<5>(a + kSide * a_row, a_row);
      Unit::template Multiply<kKind, 2, 5, 6>();
    }
    if (Exists(3)) Unit::template Multiply<kKind, 3, 5, 7>();
  }

  template <int kSums>
  void End() const {
    if (!Exists(kSums)) return;
    if (columns_[kSums % 2] == kSide) return Unit::template Store<kSums>(Sums(kSums), dot_.c_row);
    TileBuffer padded;
    Unit::template Store<kSums>(&padded, kRowBytes);
    CopyRows(padded.rows[0], kRowBytes, Sums(kSums), dot_.c_row, rows_[kSums / 2], columns_[kSums % 2] * kWordBytes);
  }

  const Dot dot_;
  const Index row_, column_, rows_[2], columns_[2];
};

// XLA uses tiles on the same threads, so they are configured and released in every call.
template <class Unit, DotKind kKind>
void TileDot(const Dot& dot) {
  Tails tails;
  if (dot.words % kSide) tails = {};
  Ahead ahead = dot.ahead;
  for (Index row = 0; row < dot.rows; row += 2 * kSide) {
    const Index rows = Min(dot.rows - row, 2 * kSide);
    if (row == 0 || rows < 2 * kSide) Unit::Configure(ShapesFor(rows));
    for (Index column = 0; column < dot.columns; column += 2 * kSide) {
      Block<Unit, kKind>(dot, row, column).Run(tails, ahead.Take(dot.words));
    }
  }
  Unit::Release();
}

template <class Unit, DotKind kKind>
constexpr DotKernel TileKernel(Format format) {
  const TileSize tile{2 * kSide, 2 * kSide};
  return {kKind, format, format, tile, kAmx, TileDot<Unit, kKind>, /*least_rows=*/4, /*least_words=*/8};
}

}  // namespace
}  // namespace jax_xsmm
