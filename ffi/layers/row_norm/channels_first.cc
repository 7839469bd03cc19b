// A small group of a channels-first image is one row, in which each channel's pixels share a scale and a bias.
#include <algorithm>
#include <utility>

#include "layers/row_norm/rows.h"

namespace jax_xsmm {
namespace {

// A float32 sum should take at most 64 terms in a row. With four lanes, the pixels of one image are already 32 of them.
constexpr Index kImagesInFloat32 = 8, kMostPixels = 256;
constexpr Index kLargestGroup = 2 * kBlock;  // It is never cut, and longer float32 sums lose digits.

Rows Channels(const RowNorm& norm, const Rows& groups, RowStatistics* room) {
  const Index width = norm.width();
  for (Index row = 0; row < groups.count; ++row) std::fill_n(room + row * width, width, groups.statistics[row]);
  Rows channels = groups;
  channels.count *= width, channels.width = norm.inner, channels.statistics = room, channels.is_channel = true;
  channels.group *= width, channels.groups = norm.channels, channels.group_stride = 1;
  return channels;
}

// Before they are scaled, a channel's sums are its parameters' gradients. Each channel then gets its group's sums.
void SumChannels(const Backend& backend, const RowNorm& norm, Rows channels, const float* dz, float* plain,
                 float* weighted, float* dscale, float* dbias) {
  const float* const scale = std::exchange(channels.scale, nullptr);
  backend.rows.gradient_sums(channels, dz, plain, weighted, nullptr, nullptr);
  const Index width = norm.width();
  for (Index first = 0; first < channels.count; first += width) {
    float group_plain = 0, group_weighted = 0;
    for (Index i = first, c = (channels.group + first) % norm.channels; i < first + width; ++i, ++c) {
      if (dscale) dscale[c] += weighted[i];
      if (dbias) dbias[c] += plain[i];
      const float gain = scale ? scale[c] : 1;
      group_plain += gain * plain[i], group_weighted += gain * weighted[i];
    }
    std::fill_n(plain + first, width, group_plain), std::fill_n(weighted + first, width, group_weighted);
  }
}

RowLayout LayoutOf(const RowNorm& norm) {
  return {norm.row_size(), std::min(kBlockRows / norm.width(), kImagesInFloat32), kImagesInFloat32, Channels,
          SumChannels};
}

}  // namespace

bool SuitsChannelsFirst(const RowNorm& norm) {
  return norm.outer == 1 && norm.inner >= kPanel && norm.inner <= kMostPixels && norm.width() <= kBlockRows &&
         norm.row_size() <= kLargestGroup;
}

constinit const RowMethod kChannelsFirst = {
    [](const Backend& backend, Team& team, const RowNorm& norm, float epsilon, Pointer y) {
      ForwardByRows(backend, team, norm, LayoutOf(norm), epsilon, y);
    },
    [](const Backend& backend, Team& team, const RowNorm& norm, const RowNormGradients& gradients) {
      BackwardByRows(backend, team, norm, LayoutOf(norm), gradients);
    }};

}  // namespace jax_xsmm
