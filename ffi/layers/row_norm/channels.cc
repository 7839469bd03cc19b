// An example is a batch of its pixels, in which the channels of a group have their sums merged.
#include <algorithm>
#include <vector>

#include "gemm/gradient_sums.h"
#include "layers/batch_norm/batch_norm.h"
#include "layers/row_norm/methods.h"

namespace jax_xsmm {
namespace {

class Example {
 public:
  Example(const RowNorm& norm, Index index) : norm_(norm), start_(index * norm.example_size()) {
    batch.shape = norm.inner == 1 ? NormShape{1, norm.outer, 1, 1, norm.channels}
                                  : NormShape{1, norm.outer, norm.channels, norm.inner, 1};
    batch.arrays.activation = norm.activation, batch.arrays.x = Own(norm.x), batch.arrays.residual = Own(norm.residual);
  }

  Pointer Own(Pointer array) const { return array + start_; }
  float Scale(Index channel) const { return norm_.scale ? norm_.scale[channel] : 1; }

  void NormalizeWith(const RowStatistics* statistics) {
    const Index channels = norm_.channels, width = norm_.width();
    tables_.resize(3 * channels);
    float *const mean = tables_.data(), *const multiplier = mean + channels, *const bias = multiplier + channels;
    for (Index group = 0; group < norm_.groups; ++group) {
      const auto [centre, offset, inverse] = statistics[group];
      for (Index c = group * width; c < (group + 1) * width; ++c) {
        mean[c] = centre, multiplier[c] = inverse * Scale(c);
        bias[c] = (norm_.bias ? norm_.bias[c] : 0) - offset * multiplier[c];
      }
    }
    batch.arrays.mean = mean, batch.arrays.multiplier = multiplier, batch.arrays.bias = bias;
  }

  BatchNorm batch{};

 private:
  const RowNorm& norm_;
  const Index start_;
  std::vector<float> tables_;
};

RowStatistics Merged(const RowNorm& norm, const ChannelMoments* channels, float epsilon) {
  const Index width = norm.width();
  double offset = 0, squares = 0;
  for (Index c = 0; c < width; ++c) offset += channels[c].mean - channels[0].mean;
  const double mean = norm.centred ? channels[0].mean + offset / width : 0;
  for (Index c = 0; c < width; ++c) squares += channels[c].var + (channels[c].mean - mean) * (channels[c].mean - mean);
  return StatisticsOf(mean, squares / width, epsilon);
}

void Forward(const Backend& backend, Team& team, const RowNorm& norm, float epsilon, Pointer y) {
  team.Split(norm.examples, [&](Index index, Team& share) {
    Example example(norm, index);
    const std::vector<ChannelMoments> moments = MeasureChannels(backend, share, example.batch);
    std::vector<RowStatistics> unsaved(norm.statistics ? 0 : norm.groups);
    RowStatistics* const statistics = norm.statistics ? norm.statistics + index * norm.groups : unsaved.data();
    for (Index group = 0; group < norm.groups; ++group) {
      statistics[group] = Merged(norm, &moments[group * norm.width()], epsilon);
    }
    example.NormalizeWith(statistics);
    example.batch.arrays.y = example.Own(y);
    BatchNormalize(backend, share, example.batch);
  });
}

void BackwardOfExample(const Backend& backend, Team& team, const RowNorm& norm, const RowNormGradients& gradients,
                       Index index, double* dscale, double* dbias) {
  const Index channels = norm.channels, width = norm.width();
  const RowStatistics* const statistics = norm.statistics + index * norm.groups;
  Example example(norm, index);
  Norm& arrays = example.batch.arrays;
  example.NormalizeWith(statistics);
  arrays.dy = example.Own(gradients.dy);
  std::vector<float> tables(5 * channels);
  float *const plain = tables.data(), *const weighted = plain + channels, *const shift = weighted + channels;
  float *const slope = shift + channels, *const unit = slope + channels;
  BatchGradientSums(backend, team, example.batch, plain, weighted);

  const double count = norm.example_size() / norm.groups;
  for (Index group = 0; group < norm.groups; ++group) {
    const double offset = statistics[group].offset, inverse = statistics[group].inverse;
    double mean = 0, projection = 0;
    for (Index c = group * width; c < (group + 1) * width; ++c) {
      const double along = (weighted[c] - offset * plain[c]) * inverse;
      if (dscale) dscale[c] += along;
      if (dbias) dbias[c] += plain[c];
      mean += example.Scale(c) * plain[c], projection += example.Scale(c) * along;
    }
    std::fill_n(shift + group * width, width,
                (projection * inverse * offset - (norm.centred ? mean : 0)) * inverse / count);
    std::fill_n(slope + group * width, width, -projection * inverse / count);
    std::fill_n(unit + group * width, width, inverse);
  }
  arrays.shift = shift, arrays.slope = slope, arrays.unit = unit;
  arrays.dx = example.Own(gradients.dx), arrays.dresidual = example.Own(gradients.dresidual);
  if (arrays.dx || arrays.dresidual) BatchGradient(backend, team, example.batch);
}

void Backward(const Backend& backend, Team& team, const RowNorm& norm, const RowNormGradients& gradients) {
  // Few examples are a part each, so that those left over share the threads.
  const Index parts = norm.examples < 8 * team.size() ? norm.examples : team.size();
  const BiasSum dscale(gradients.dscale, norm.channels, parts), dbias(gradients.dbias, norm.channels, parts);
  team.Split(parts, [&](Index part, Team& share) {
    for (Index index = norm.examples * part / parts; index < norm.examples * (part + 1) / parts; ++index) {
      BackwardOfExample(backend, share, norm, gradients, index, dscale.Part(part), dbias.Part(part));
    }
  });
  dscale.Finish();
  dbias.Finish();
}

}  // namespace

constinit const RowMethod kByChannels = {Forward, Backward};

}  // namespace jax_xsmm
