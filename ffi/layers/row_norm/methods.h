// The ways to normalise rows, of which there is at least one element.
#pragma once

#include <cmath>

#include "layers/row_norm/row_norm.h"

namespace jax_xsmm {

struct RowMethod {
  void (*forward)(const Backend&, Team&, const RowNorm&, float epsilon, Pointer y);
  void (*backward)(const Backend&, Team&, const RowNorm&, const RowNormGradients&);
};

extern const RowMethod kByRows;         // For rows without gaps, in which each channel has one element.
extern const RowMethod kChannelsFirst;  // Where SuitsChannelsFirst.
extern const RowMethod kByChannels;     // Each example goes through batch norm's passes while it is in cache.

// Whether each channel has enough pixels to fill vectors, in a group without gaps that is one block.
bool SuitsChannelsFirst(const RowNorm& norm);

inline RowStatistics StatisticsOf(double mean, double variance, float epsilon) {
  return {float(mean), float(mean - float(mean)), float(1 / std::sqrt(variance + epsilon))};
}

}  // namespace jax_xsmm
