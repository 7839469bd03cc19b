#include "layers/row_norm/row_norm.h"

#include <algorithm>

#include "layers/row_norm/methods.h"

namespace jax_xsmm {
namespace {

const RowMethod& MethodFor(const RowNorm& norm) {
  if (norm.outer == 1 && norm.inner == 1) return kByRows;
  return SuitsChannelsFirst(norm) ? kChannelsFirst : kByChannels;
}

}  // namespace

void RowNormForward(const Backend& backend, Team& team, const RowNorm& norm, float epsilon, Pointer y) {
  if (norm.examples * norm.example_size() > 0) return MethodFor(norm).forward(backend, team, norm, epsilon, y);
  if (norm.statistics) std::fill_n(norm.statistics, norm.examples * norm.groups, StatisticsOf(0, 0, epsilon));
}

void RowNormBackward(const Backend& backend, Team& team, const RowNorm& norm, const RowNormGradients& gradients) {
  if (norm.examples * norm.example_size() > 0) return MethodFor(norm).backward(backend, team, norm, gradients);
  for (const Pointer sums : {gradients.dscale, gradients.dbias})
    std::fill_n(sums.as<float>(), sums ? norm.channels : 0, 0);
}

}  // namespace jax_xsmm
