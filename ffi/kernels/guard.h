// What decides where Winograd's algorithm may be used. Magnitudes are compared as integers, which puts NaN on top.
#pragma once

#include "kernels/lanes.h"
#include "kernels/window.h"

namespace jax_xsmm {
namespace {

inline Ints Larger(Ints a, Ints b) { return a > b ? a : b; }
inline Ints Smaller(Ints a, Ints b) { return a < b ? a : b; }
inline float AsFloat(int32_t magnitude) { return __builtin_bit_cast(float, magnitude); }

inline unsigned LaneBits(Ints flags) { return PositiveBits(flags ? Splat(1) : Vec{}); }

template <class Lanes>
inline Ints LoadMagnitudes(const float* from, Lanes lanes) {
  return Load<Ints>(from, lanes) & 0x7FFFFFFF;
}

// For each pixel of a region, its largest magnitude, and a checksum that equal pixels share.
struct PixelMap {
  static constexpr Index kRows = Region::kMostRows + 2, kStride = Region::kMostColumns + 2 + kLanes;

  int32_t largest[kRows][kStride];
  uint32_t checksums[kRows][kStride];

  // Padding is zero, and equals no other pixel of a window.
  void Pad(Index row, Index first, Index end) {
    for (Index column = first; column < end; ++column) {
      largest[row][column] = 0, checksums[row][column] = 1 + row * kStride + column;
    }
  }

  // Up to kLanes pixels. A whole vector of the map is written.
  [[gnu::always_inline]] void Measure(Index row, Index column, const float* pixels, int count, Index channels) {
    constexpr int kTogether = 4;
    Words maxima[kLanes], sums[kLanes];
#pragma GCC unroll 4
    for (int first = 0; first < kLanes; first += kTogether) {
      Ints most[kTogether] = {};
      Words sum[kTogether] = {};
      ForEachVector(first < count ? channels : 0, [&](Index channel, auto lanes) {
#pragma GCC unroll 4
        for (int i = 0; i < kTogether; ++i) {
          const Ints magnitudes = LoadMagnitudes(pixels + Min(first + i, count - 1) * channels + channel, lanes);
          most[i] = Larger(most[i], magnitudes), sum[i] += Words(magnitudes);
        }
      });
#pragma GCC unroll 4
      for (int i = 0; i < kTogether; ++i) maxima[first + i] = Words(most[i]), sums[first + i] = sum[i];
    }
    Transpose(maxima), Transpose(sums);
    for (int i = 1; i < kLanes; ++i) maxima[0] = Words(Larger(Ints(maxima[0]), Ints(maxima[i]))), sums[0] += sums[i];
    Store(&largest[row][column], maxima[0]), Store(&checksums[row][column], sums[0]);
  }

  struct Windows {
    Ints largest, has_twins;
  };

  // The 3 x 3 windows that start at a vector of pixels.
  [[gnu::always_inline]] Windows WindowsAt(Index row, Index column) const {
    Windows windows{};
    Words seen[9];
#pragma GCC unroll 9
    for (int place = 0; place < 9; ++place) {
      windows.largest = Larger(windows.largest, Load<Ints>(&largest[row + place / 3][column + place % 3]));
      seen[place] = Load<Words>(&checksums[row + place / 3][column + place % 3]);
#pragma GCC unroll 8
      for (int other = 0; other < place; ++other) windows.has_twins |= seen[place] == seen[other];
    }
    return windows;
  }
};

[[gnu::flatten]] void MeasureTiles(const Region& region, TileRange* ranges, Index ranges_stride) {
  const Square& pixels = region.pixels;
  const Index first = pixels.first_column < 0 ? 0 : Min(pixels.first_column, region.columns + 2),
              end = Min(pixels.end_column, region.columns + 2);
  PixelMap map;
  for (Index row = 0; row < region.rows + 2; ++row) {
    const bool exists = row >= pixels.first_row && row < pixels.end_row && first < end;
    for (Index column = first; exists && column < end; column += kLanes) {
      map.Measure(row, column, pixels.array + (pixels.origin + row * pixels.row_stride + column * pixels.column_stride),
                  Min(kLanes, end - column), pixels.column_stride);
    }
    map.Pad(row, 0, first), map.Pad(row, exists ? end : first, RoundUp(region.columns, kLanes) + 2);
  }

  for (Index top = 0; top < region.rows; top += kTileSide, ranges += ranges_stride) {
    for (Index left = 0; left < region.columns; left += kLanes) {
      Ints most{}, least = Ints{} + INT32_MAX;
      for (Index row = top; row < Min(top + kTileSide, region.rows); ++row) {
        const auto [largest, has_twins] = map.WindowsAt(row, left);
        most = Larger(most, largest), least = Smaller(least, largest & ~has_twins);
      }
      const Index lanes = Min(kLanes, region.columns - left);
      for (Index start = 0; start < lanes; start += kTileSide) {
        int32_t high = most[start], low = least[start];
        for (Index lane = start + 1; lane < Min(start + kTileSide, lanes); ++lane) {
          high = most[lane] > high ? most[lane] : high, low = least[lane] < low ? least[lane] : low;
        }
        ranges[(left + start) / kTileSide] = {AsFloat(low), AsFloat(high)};
      }
    }
  }
}

bool AreFinite(const float* values, Index count) {
  Ints most{};
  ForEachVector(count, [&](Index i, auto lanes) { most = Larger(most, LoadMagnitudes(values + i, lanes)); });
  return !LaneBits(most >= 0x7F800000);
}

void SumMagnitudes(const float* panel, Index rows, float* sums) {
  Vec totals[kPanel / kLanes] = {};
  for (Index i = 0; i < rows * kPanel; i += kPanel) {
    for (int v = 0; v < kPanel / kLanes; ++v) totals[v] += Vec(LoadMagnitudes(panel + i + v * kLanes, Whole{}));
  }
  __builtin_memcpy(sums, totals, sizeof totals);
}

// Adding 2^23 rounds to a whole number. A few rows are usually enough to show a fraction in every column.
bool HasWholeColumn(Matrix matrix, Index rows, Index columns) {
  constexpr Index kRowsAtOnce = 32;
  bool found = false;
  ForEachVector(columns, [&](Index column, auto lanes) {
    Ints nonzero{}, fractional{};
    for (Index first = 0; first < rows && __builtin_popcount(LaneBits(fractional)) < lanes; first += kRowsAtOnce) {
      for (Index row = first; row < Min(rows, first + kRowsAtOnce); ++row) {
        const Vec x = Vec(LoadMagnitudes(matrix.Row(row).as<float>() + column, lanes));
        nonzero |= x != 0, fractional |= (x < 0x1p23f) & (x + 0x1p23f - 0x1p23f != x);
      }
    }
    found |= LaneBits(nonzero & ~fractional) != 0;
  });
  return found;
}

}  // namespace
}  // namespace jax_xsmm
