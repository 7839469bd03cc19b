// The passes over rows that lie without gaps. A layout says how those rows meet the scale and bias.
#pragma once

#include "layers/row_norm/methods.h"

namespace jax_xsmm {

// A block stays in the first cache: it has at most so many elements, and meets the scale and bias in so many rows.
constexpr Index kBlock = 2048, kBlockRows = 64;

struct RowLayout {
  Index segment;    // Of a row. Only rows that meet the scale and bias as they are may be cut.
  Index most_rows;  // Of a block.
  // A channel's float32 sum takes the terms of so many examples before it is added to one in double precision.
  Index examples_in_float32;
  // A block's elements as the rows that meet the scale and bias. `room` can hold the statistics of those.
  Rows (*scaled)(const RowNorm&, const Rows& block, RowStatistics* room);
  // RowKernels::gradient_sums, for those rows.
  void (*gradient_sums)(const Backend&, const RowNorm&, Rows scaled, const float* dz, float* plain, float* weighted,
                        float* dscale, float* dbias);
};

void ForwardByRows(const Backend& backend, Team& team, const RowNorm& norm, const RowLayout& layout, float epsilon,
                   Pointer y);
void BackwardByRows(const Backend& backend, Team& team, const RowNorm& norm, const RowLayout& layout,
                    const RowNormGradients& gradients);

}  // namespace jax_xsmm
