// An example is a batch of its pixels. Its statistics take each group for one channel.
#include <algorithm>
#include <vector>

#include "base/scratch.h"
#include "gemm/gradient_sums.h"
#include "layers/batch_norm/batch_norm.h"
#include "layers/row_norm/methods.h"

namespace jax_xsmm {
namespace {

class Example {
 public:
  Example(const RowNorm& norm, Index index)
      : norm_(norm), start_(index * norm.example_size()), tables_(3 * norm.channels) {
    batch.shape = norm.inner == 1 ? NormShape{1, norm.outer, 1, 1, norm.channels}
                                  : NormShape{1, norm.outer, norm.channels, norm.inner, 1};
    batch.arrays.activation = norm.activation, batch.arrays.x = Own(norm.x), batch.arrays.residual = Own(norm.residual);
  }

  Pointer Own(Pointer array) const { return array + start_; }
  float Scale(Index channel) const { return norm_.scale ? norm_.scale[channel] : 1; }

  void NormalizeWith(const RowStatistics* statistics) {
    const Index channels = norm_.channels, width = norm_.width();
    float *const mean = tables_.as(), *const multiplier = mean + channels, *const bias = multiplier + channels;
    for (Index group = 0; group < norm_.groups; ++group) {
      const auto [centre, offset, inverse] = statistics[group];
      const Index first = group * width, end = first + width;
      std::fill(mean + first, mean + end, centre);
      for (Index c = first; c < end; ++c) multiplier[c] = inverse * Scale(c);
      for (Index c = first; c < end; ++c) bias[c] = (norm_.bias ? norm_.bias[c] : 0) - offset * multiplier[c];
    }
    batch.arrays.mean = mean, batch.arrays.multiplier = multiplier, batch.arrays.bias = bias;
  }

  BatchNorm batch{};

 private:
  const RowNorm& norm_;
  const Index start_;
  const Scratch tables_;
};

void Forward(const Backend& backend, Team& team, const RowNorm& norm, float epsilon, Pointer y) {
  team.Split(norm.examples, [&](Index index, Team& share) {
    Example example(norm, index);
    BatchNorm grouped = example.batch;
    grouped.shape = {1, norm.outer, norm.groups, norm.width() * norm.inner, 1};
    const std::vector<ChannelMoments> moments = MeasureChannels(backend, share, grouped);
    std::vector<RowStatistics> unsaved(norm.statistics ? 0 : norm.groups);
    RowStatistics* const statistics = norm.statistics ? norm.statistics + index * norm.groups : unsaved.data();
    for (Index group = 0; group < norm.groups; ++group) {
      const double mean = moments[group].mean, var = moments[group].var;
      statistics[group] = norm.centred ? StatisticsOf(mean, var, epsilon) : StatisticsOf(0, var + mean * mean, epsilon);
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
  const Scratch tables(5 * channels);
  float *const plain = tables.as(), *const weighted = plain + channels, *const shift = weighted + channels;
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
