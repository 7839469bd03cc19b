#include "layers/batch_norm/batch_norm.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>
#include <vector>

#include "base/scratch.h"

namespace jax_xsmm {
namespace {

constexpr Index kChunk = 1 << 15;  // Elements; a chunk of y is still in cache when its signs are packed.
// A table is small if it has at most so many entries for each row of the images, within these limits.
constexpr Index kEntriesPerRow = 32, kSmallTable = 1024, kLargestTable = 4096;
constexpr Index kShortRun = 8 * kPanel;
// A pattern that is shorter than this is repeated to whole vectors, if the table is then used often enough.
constexpr Index kShortPattern = 256, kLeastRepeats = 8;
constexpr Index kLeastPartTables = 16;  // A part's elements, in tables, that pay for sums of its own.

// The tables through which the kernels see per-channel values; see Norm.
class Tables {
 public:
  explicit Tables(const BatchNorm& given)
      : norm_(given.arrays),
        shape_(given.shape),
        spans_blocks_(SpansBlocks(shape_)),
        size_(LayOut()),
        values_(size_ == shape_.channels() ? 0 : 6 * size_) {
    float* table = values_.as();
    for (const float** values :
         {&norm_.mean, &norm_.multiplier, &norm_.bias, &norm_.shift, &norm_.slope, &norm_.unit}) {
      if (!*values || !table) continue;
      Spread(std::exchange(*values, table), table);
      table += size_;
    }
  }

  const Norm& norm() const { return norm_; }
  Index padded_size() const { return size_ + kPanel; }

  template <class T>
  void Spread(const float* per_channel, T* table) const {
    ForEachRun(
        [&](Index channel, Index position, Index count) { std::fill_n(table + position, count, per_channel[channel]); },
        [&](Index channel, Index position, Index count) {
          std::copy_n(per_channel + channel, count, table + position);
        });
  }

  void AddUp(const double* table, double* per_channel) const {
    ForEachRun([&](Index channel, Index position,
                   Index count) { per_channel[channel] += std::reduce(table + position, table + position + count); },
               [&](Index channel, Index position, Index count) {
                 for (Index i = 0; i < count; ++i) per_channel[channel + i] += table[position + i];
               });
  }

 private:
  // One table spans all the channel blocks if their runs would leave vectors half empty, or are short and it is small.
  static bool SpansBlocks(const NormShape& shape) {
    const Index run = shape.inner * shape.block_channels, table = run * shape.channel_blocks;
    const Index most = std::clamp<Index>(kEntriesPerRow * shape.examples * shape.outer, kSmallTable, kLargestTable);
    return shape.channel_blocks > 1 && (run < 2 * kPanel || shape.inner == 1 || (run <= kShortRun && table <= most));
  }

  // Returns the size of a table.
  Index LayOut() {
    const Index block_run = shape_.inner * shape_.block_channels;
    const Index pattern = spans_blocks_ ? shape_.channel_blocks * block_run : shape_.block_channels;
    norm_.runs = spans_blocks_ ? 1 : shape_.channel_blocks;
    norm_.run = norm_.runs == 1 ? shape_.size() : block_run;
    const Index whole = std::lcm(pattern, kPanel);
    const bool repeats_pay = pattern < kPanel || (pattern < kShortPattern && norm_.run >= kLeastRepeats * whole);
    norm_.period = std::min(repeats_pay ? whole : pattern, norm_.run);
    return norm_.runs * norm_.period;
  }

  // Calls one of these with (first channel, first position, count): for positions of one channel, or of consecutive
  // ones.
  void ForEachRun(auto same, auto consecutive) const {
    const Index width = shape_.block_channels, repeats = spans_blocks_ ? shape_.inner : norm_.period / width;
    for (Index position = 0; position < size_;) {
      for (Index block = 0; block < shape_.channel_blocks; ++block, position += repeats * width) {
        if (width == 1) same(block, position, repeats);
        for (Index i = 0; i < repeats && width > 1; ++i) consecutive(block * width, position + i * width, width);
      }
    }
  }

  Norm norm_;
  const NormShape shape_;
  const bool spans_blocks_;
  const Index size_;
  const Scratch values_;
};

// Pieces of the flat array that start on a byte of the signs: whole examples, or parts of one.
class Chunks {
 public:
  explicit Chunks(const BatchNorm& norm)
      : norm_(norm),
        size_(norm.shape.example_size()),
        examples_(std::max<Index>(kChunk / size_, 1)),
        parts_(CeilDiv(size_, kChunk)) {}

  Index count() const { return CeilDiv(norm_.shape.examples, examples_) * parts_; }

  struct Chunk {
    Index begin, rows, columns;
    uint8_t* signs;
    Index end() const { return begin + rows * columns; }
  };

  Chunk operator[](Index index) const {
    const Index example = index / parts_ * examples_, column = index % parts_ * kChunk;
    return {example * size_ + column, std::min(examples_, norm_.shape.examples - example),
            std::min(kChunk, size_ - column),
            norm_.signs ? norm_.signs + example * CeilDiv(size_, 8) + column / 8 : nullptr};
  }

  void ForEach(Team& team, FunctionRef<void(const Chunk&)> body) const {
    team.For(count(), [&](Index index) { body((*this)[index]); });
  }

 private:
  const BatchNorm& norm_;
  const Index size_, examples_, parts_;
};

void WithSigns(const Backend& backend, const Chunks::Chunk& chunk, FunctionRef<void(const NormRange&)> body) {
  const Scratch positive(chunk.signs ? kChunk + 8 : 0, Type::kU8);
  if (chunk.signs) backend.unpack_signs(chunk.signs, positive.as<uint8_t>(), chunk.rows, chunk.columns);
  body({chunk.begin, chunk.end(), positive.as<uint8_t>()});
}

// Runs a kernel that adds to `kinds` tables of sums, and returns their totals as [kinds][channels].
std::vector<double> Reduce(Team& team, const BatchNorm& norm, const Tables& tables, Index kinds,
                           FunctionRef<void(const Chunks::Chunk&, double*)> kernel) {
  const Chunks chunks(norm);
  const Index table = tables.padded_size(), channels = norm.shape.channels(), stride = RoundUp(kinds * table, kPanel);
  const Index parts = std::clamp<Index>(norm.shape.size() / (kLeastPartTables * table), 1,
                                        std::min<Index>(team.size(), chunks.count()));
  const Scratch scratch(parts * stride * sizeof(double), Type::kU8);
  team.For(parts, [&](Index part) {
    double* sums = scratch.as<double>() + part * stride;
    std::fill_n(sums, stride, 0);
    for (Index i = chunks.count() * part / parts; i < chunks.count() * (part + 1) / parts; ++i) kernel(chunks[i], sums);
  });
  std::vector<double> totals(kinds * channels);
  for (Index part = 0; part < parts; ++part) {
    for (Index kind = 0; kind < kinds; ++kind) {
      tables.AddUp(scratch.as<double>() + part * stride + kind * table, &totals[kind * channels]);
    }
  }
  return totals;
}

// Each channel's first value, or 0 if that does not count or is not finite.
std::vector<float> Centres(const Backend& backend, const BatchNorm& norm) {
  const Index blocks = norm.shape.channel_blocks, width = norm.shape.block_channels, stride = norm.shape.inner * width;
  std::vector<float> centres(blocks * width);
  backend.convert({norm.arrays.x, stride}, {{centres.data()}, width}, blocks, width);
  for (Index block = 0; block < blocks; ++block) {
    for (Index c = 0; c < width; ++c) {
      float& centre = centres[block * width + c];
      if (!std::isfinite(centre) || (norm.arrays.mask && !norm.arrays.mask[block * stride + c])) centre = 0;
    }
  }
  return centres;
}

}  // namespace

std::vector<ChannelMoments> MeasureChannels(const Backend& backend, Team& team, const BatchNorm& norm) {
  const Index channels = norm.shape.channels();
  std::vector<ChannelMoments> moments(channels);
  if (norm.shape.size() == 0) return moments;
  const Tables tables(norm);
  const std::vector<float> centres = Centres(backend, norm);
  std::vector<double> centre_table(tables.padded_size());
  tables.Spread(centres.data(), centre_table.data());
  const auto totals =
      Reduce(team, norm, tables, norm.arrays.mask ? 3 : 2, [&](const Chunks::Chunk& chunk, double* sums) {
        backend.moments(tables.norm(), {chunk.begin, chunk.end(), nullptr}, centre_table.data(), sums);
      });
  const bool masked = norm.arrays.mask;
  const double all = norm.shape.size() / channels;
  for (Index c = 0; c < channels; ++c) {
    const double counted = masked ? totals[2 * channels + c] : all,
                 weight = masked ? 1 / std::max(counted, 1.0) : 1 / all;
    const double offset = totals[c] * weight;
    moments[c] = {centres[c] + offset, std::max(totals[channels + c] * weight - offset * offset, 0.0), counted};
  }
  return moments;
}

void BatchStatistics(const Backend& backend, Team& team, const BatchNorm& norm, const Statistics& out) {
  const std::vector<ChannelMoments> moments = MeasureChannels(backend, team, norm);
  for (size_t c = 0; c < moments.size(); ++c) {
    out.mean[c] = moments[c].mean, out.var[c] = moments[c].var, out.count[c] = moments[c].count;
    if (out.scaled_var) out.scaled_var[c] = moments[c].var * 0x1p-130;
  }
}

void BatchNormalize(const Backend& backend, Team& team, const BatchNorm& norm) {
  if (norm.shape.size() == 0) return;
  const Tables tables(norm);
  Chunks(norm).ForEach(team, [&](const Chunks::Chunk& chunk) {
    backend.normalize(tables.norm(), {chunk.begin, chunk.end(), nullptr});
    if (chunk.signs) backend.pack_signs(norm.arrays.y + chunk.begin, chunk.signs, chunk.rows, chunk.columns);
  });
}

void BatchGradientSums(const Backend& backend, Team& team, const BatchNorm& norm, float* plain, float* weighted) {
  const Index channels = norm.shape.channels();
  if (norm.shape.size() == 0) {
    for (float* zeros : {plain, weighted}) std::fill_n(zeros, channels, 0);
    return;
  }
  const Tables tables(norm);
  const auto totals = Reduce(team, norm, tables, 2, [&](const Chunks::Chunk& chunk, double* sums) {
    WithSigns(backend, chunk, [&](const NormRange& range) { backend.gradient_sums(tables.norm(), range, sums); });
  });
  std::copy_n(totals.begin(), channels, plain);
  std::copy_n(totals.begin() + channels, channels, weighted);
}

void BatchGradient(const Backend& backend, Team& team, const BatchNorm& norm) {
  if (norm.shape.size() == 0) return;
  const Tables tables(norm);
  Chunks(norm).ForEach(team, [&](const Chunks::Chunk& chunk) {
    WithSigns(backend, chunk, [&](const NormRange& range) { backend.norm_gradient(tables.norm(), range); });
  });
}

}  // namespace jax_xsmm
