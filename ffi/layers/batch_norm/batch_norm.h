// The four passes of batch normalisation. What lies between them is per channel, and is left to the caller, who may
// need to merge it with that of other devices.
#pragma once

#include <vector>

#include "base/team.h"
#include "kernels/backend.h"

namespace jax_xsmm {

// x is [examples, outer, channel_blocks, inner, block_channels]; per-channel arrays are [channel_blocks,
// block_channels].
struct NormShape {
  Index examples, outer, channel_blocks, inner, block_channels;

  Index channels() const { return channel_blocks * block_channels; }
  Index example_size() const { return outer * inner * channels(); }
  Index size() const { return examples * example_size(); }
};

// In `arrays` the per-channel values come one for each channel, not as tables, and the layout is left unset.
// `signs`, if present, is [examples, example_size / 8 rounded up]: one bit for each element, whether y > 0.
struct BatchNorm {
  NormShape shape;
  Norm arrays;
  uint8_t* signs = nullptr;
};

struct Statistics {
  float *mean, *var, *count;
  float* scaled_var = nullptr;  // The variance over 2^130, which cannot overflow.
};

struct ChannelMoments {
  double mean, var, count;
};

std::vector<ChannelMoments> MeasureChannels(const Backend& backend, Team& team, const BatchNorm& norm);
void BatchStatistics(const Backend& backend, Team& team, const BatchNorm& norm, const Statistics& out);
void BatchNormalize(const Backend& backend, Team& team, const BatchNorm& norm);
// The sums of dz and of dz * (x - mean).
void BatchGradientSums(const Backend& backend, Team& team, const BatchNorm& norm, float* plain, float* weighted);
void BatchGradient(const Backend& backend, Team& team, const BatchNorm& norm);

}  // namespace jax_xsmm
