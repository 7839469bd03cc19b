// What the kernels of sliding windows are given. All but `correlate` have channels in their lanes.
#pragma once

#include "kernels/epilogue_steps.h"

namespace jax_xsmm {

// The pixel that a window's first output reads at one of its places.
struct Tap {
  Index pixel, place;
};

// Memory that will be needed next, and is fetched in order: windows jump about too much for a core's own prefetcher.
struct Upcoming {
  uintptr_t next = 0;
  double bytes = 0;  // For each element of the outputs.

  [[gnu::always_inline]] Upcoming After(Index elements) const { return {next + Index(elements * bytes), bytes}; }
};

// Evenly spaced outputs that have the same taps. Strides are in elements.
struct Window {
  const Tap* taps;
  Index count, pixels, channels, from_stride, to_stride;
  Pointer from = {};         // All of the images.
  Pointer to = {};           // At the first output.
  bool rounds = false;       // Whether float32 is read as bfloat16.
  float* weights = nullptr;  // [places, group, channels]
  Index group = 1;           // Channels that are mixed with each other.
  float factor = 1;
  Pointer places = {};  // Of the maxima, uint8 or uint16. For a window with no tap, all ones.
  Upcoming upcoming[2] = {};
};

// Neighbouring taps of a depthwise window. At tap t, output i reads pixels[i * step + t], which may be a row of zeros.
struct TapRun {
  static constexpr Index kMostTaps = 3, kLongestStep = 2;

  const void* const* pixels;
  Index taps, step;
  const float* weights;  // Of the first tap.
};

// Evenly spaced outputs of a depthwise or narrowly grouped convolution: to = finish(sum of pixels * weights).
struct DepthwiseLine {
  const TapRun* runs;
  Index count, pixels, channels;
  Index group;                         // Channels that are mixed with each other.
  Index weights_stride, input_stride;  // From one tap of a run to the next, and from one input of a group to the next.
  Type type;                           // Of the pixels.
  bool rounds;                         // Whether float32 is read as bfloat16.
  Matrix to;
  const Epilogue* finish;
  Upcoming upcoming[2];
};

// A small square of pixels, or of anything else that is float32 channels.
struct Square {
  float* array;
  Index origin, row_stride, column_stride;
  // What exists of it: the rest is read as zero, and not written.
  Index first_row = 0, end_row = 6, first_column = 0, end_column = 6;
};

constexpr Index kTileSide = 4;  // Of the outputs that Winograd's algorithm computes together.

// The transforms of Winograd's F(4 x 4, 3 x 3).
enum class Winograd {
  kInput,           // 6 x 6 pixels to 6 x 6 points.
  kKernel,          // 3 x 3 places to the points.
  kOutput,          // The points to 4 x 4 pixels.
  kOutputGradient,  // The transposes of those two.
  kKernelGradient,
};

struct WindowKernels {
  void (*weigh)(const DepthwiseLine&);
  void (*weight_gradient)(const Window&);  // weights += sum of from * to.
  // The same two for groups of several channels. `weigh_groups` reads the rows of its weights in whole vectors.
  Index widest_group;
  void (*weigh_groups)(const DepthwiseLine&);
  void (*group_gradient)(const Window&);  // Row i of a place's weights takes channel i of each group of `to`.
  void (*sum)(const Window&);             // to = factor * sum of from.
  void (*max)(const Window&);             // Also writes `places`, laid out like `to`, if that is present.
  void (*route)(const Window&);           // to = sum of from where `places`, laid out like it, is the tap's.
  // sums[i] += the sum over j < terms of x[i + j] * weights[j], for i < count.
  void (*correlate)(const float* x, const float* weights, Index terms, float* sums, Index count);
  void (*sum_rows)(Matrix from, float* sums, Index rows, Index columns);
  // For float32, with a factor for each column.
  void (*scale)(Matrix from, const float* factors, Matrix to, Index rows, Index columns);
  void (*winograd)(Winograd, const Square& from, const Square& to, Index channels);
};

// Some tiles of a 3 x 3 convolution: the pixels that they read, whose channels have no gaps, and how many outputs.
struct Region {
  static constexpr Index kMostRows = 8 * kTileSide, kMostColumns = 16 * kTileSide;

  Square pixels;
  Index rows, columns;
};

// Over a tile's windows, the least and the most of their largest magnitudes. The least is 0 if a window holds two equal
// pixels, and the most is NaN if a value is.
struct TileRange {
  float least, most;
};

struct GuardKernels {
  void (*measure_tiles)(const Region&, TileRange* ranges, Index ranges_stride);
  void (*sum_magnitudes)(const float* panel, Index rows, float* sums);  // For each of its columns.
  bool (*are_finite)(const float* values, Index count);
  // Whether a column of float32 holds only whole numbers, and not only zeros.
  bool (*has_whole_column)(Matrix, Index rows, Index columns);
};

}  // namespace jax_xsmm
