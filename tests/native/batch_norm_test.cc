#include "layers/batch_norm/batch_norm.h"

#include <algorithm>
#include <cmath>

#include "harness.h"

namespace jax_xsmm {
namespace {

constexpr double kTolerance = 2e-5;
constexpr double kKink = 1e-4;  // Closer to zero than this, rounding decides ReLU's slope.

class NormCase {
 public:
  NormCase(Random& random, NormShape shape)
      : shape_(shape),
        size_(shape.size()),
        channels_(shape.channels()),
        activation_(random.OneIn(3) ? Activation(Activation::kRelu) : random.AnyActivation()),
        uses_signs_(activation_ == Activation::kRelu && !random.OneIn(3)),
        centre_(random.Pick({0, 100})),
        x_(random.Floats(size_, random.FloatType(), 2, centre_)),
        mean_(random.Floats(channels_, Type::kF32, 1, centre_)),
        multiplier_(random.Floats(channels_)),
        bias_(random.Floats(channels_)),
        slope_(random.Floats(channels_)),
        dy_(random.Floats(size_, x_.type)),
        shift_(random.Maybe(random.Floats(channels_))),
        residual_(random.Maybe(random.Floats(size_, x_.type))),
        mask_(random.Coin() ? std::optional(random.Integers(size_, Type::kBool, 0, 1)) : std::nullopt),
        unit_(random.Maybe(random.Floats(channels_))) {
    ComputeStatistics();
    ComputePasses();
  }

  // x in units of 2^65 has a variance that overflows, and that is x's own once it is scaled.
  void RunHuge(const Backend& backend, Team& team, Memory& memory) const {
    Array huge = x_;
    for (double& value : huge.values) value *= 0x1p65;
    BatchNorm norm{shape_, {}};
    norm.arrays.x = memory.Input(huge);
    norm.arrays.mask = memory.Input(mask_).as<uint8_t>();
    const auto output = [&] { return memory.Output(channels_).as<float>(); };
    const Statistics out{output(), output(), output(), output()};
    BatchStatistics(backend, team, norm, out);
    ExpectClose("scaled_var", {out.scaled_var}, batch_var_, 2e-7);
  }

  void Run(const Backend& backend, Team& team, Memory& memory) const {
    const auto table = [&](const auto& array) { return memory.Input(array).template as<float>(); };
    BatchNorm norm{shape_, {}};
    norm.arrays.x = memory.Input(x_);
    norm.arrays.mask = memory.Input(mask_).as<uint8_t>();
    const Pointer mean = memory.Output(channels_), var = memory.Output(channels_), count = memory.Output(channels_);
    BatchStatistics(backend, team, norm, {mean.as<float>(), var.as<float>(), count.as<float>()});
    ExpectClose("mean", mean, batch_mean_, 2e-7);
    ExpectClose("var", var, batch_var_, 2e-7);
    ExpectClose("count", count, count_, 0);

    norm.arrays.activation = activation_;
    norm.arrays.mean = table(mean_), norm.arrays.multiplier = table(multiplier_), norm.arrays.bias = table(bias_);
    norm.arrays.residual = memory.Input(residual_);
    norm.arrays.y = memory.Output(size_, x_.type);
    norm.signs = memory.OutputIf(uses_signs_, shape_.examples * SignBytes(), Type::kU8).as<uint8_t>();
    BatchNormalize(backend, team, norm);
    ExpectClose("y", norm.arrays.y, y_, kTolerance);
    for (Index i = 0; i < size_ && uses_signs_; ++i) {
      const Index example = i / shape_.example_size(), bit = i % shape_.example_size();
      Expect((norm.signs[example * SignBytes() + bit / 8] >> bit % 8 & 1) == (Read(norm.arrays.y, i) > 0),
             "wrong sign");
    }

    norm.arrays.y = {};
    if (uses_signs_) norm.arrays.residual = {};  // The signs say all that it did.
    norm.arrays.dy = memory.Input(dy_);
    const Pointer plain = memory.Output(channels_), weighted = memory.Output(channels_);
    BatchGradientSums(backend, team, norm, plain.as<float>(), weighted.as<float>());
    ExpectClose("plain", plain, plain_, kTolerance);
    ExpectClose("weighted", weighted, weighted_, kTolerance);

    if (shift_) norm.arrays.shift = table(shift_), norm.arrays.slope = table(slope_), norm.arrays.unit = table(unit_);
    norm.arrays.dx = memory.Output(size_, x_.type);
    if (residual_) norm.arrays.dresidual = memory.Output(size_, residual_->type);
    BatchGradient(backend, team, norm);
    ExpectClose("dx", norm.arrays.dx, dx_, kTolerance);
    ExpectClose("dresidual", norm.arrays.dresidual, dz_, kTolerance);
  }

 private:
  Index SignBytes() const { return CeilDiv(shape_.example_size(), 8); }
  bool Counts(Index i) const { return !mask_ || (*mask_)[i]; }
  Index Channel(Index i) const {
    const Index width = shape_.block_channels;
    return i / (shape_.inner * width) % shape_.channel_blocks * width + i % width;
  }

  void ComputeStatistics() {
    count_ = batch_mean_ = batch_var_ = Values(channels_);
    for (Index i = 0; i < size_; ++i) count_[Channel(i)] += Counts(i);
    for (Index i = 0; i < size_; ++i) {
      if (Counts(i)) batch_mean_[Channel(i)] += x_[i] / count_[Channel(i)];
    }
    for (Index i = 0; i < size_; ++i) {
      if (Counts(i)) batch_var_[Channel(i)] += std::pow(x_[i] - batch_mean_[Channel(i)], 2) / count_[Channel(i)];
    }
  }

  void ComputePasses() {
    plain_ = weighted_ = Values(channels_);
    for (Index i = 0; i < size_; ++i) {
      const Index c = Channel(i);
      const double centred = x_[i] - mean_[c];
      const double z = centred * multiplier_[c] + bias_[c] + (residual_ ? (*residual_)[i] : 0);
      if (std::abs(z) < kKink) dy_.values[i] = 0;
      const auto [y, slope] = Activated(activation_, z);
      const double dz = dy_[i] * slope;
      y_.push_back(y), dz_.push_back(dz);
      plain_[c] += dz, weighted_[c] += dz * centred;
      const double steepness = slope_[c] * (unit_ ? (*unit_)[c] : 1);
      dx_.push_back(dz * multiplier_[c] + (shift_ && Counts(i) ? (*shift_)[c] + steepness * centred : 0));
    }
  }

  const NormShape shape_;
  const Index size_, channels_;
  const Activation activation_;
  const bool uses_signs_;
  const double centre_;
  Array x_, mean_, multiplier_, bias_, slope_, dy_;
  const std::optional<Array> shift_, residual_, mask_, unit_;
  Values batch_mean_, batch_var_, count_, y_, dz_, plain_, weighted_, dx_;
};

// Channels last, channels first, or in blocks.
NormShape AnyShape(Random& random, double elements) {
  const Index layout = random.Below(3);
  if (layout == 2) {
    const Index outer = random.Pick({1, 1, 3});
    const auto [examples, blocks, inner, channels] = random.Sizes<4>(elements / outer);
    return {examples, outer, blocks, inner, channels};
  }
  const auto [examples, pixels, channels] = random.Sizes<3>(elements);
  return layout == 0 ? NormShape{examples, pixels, 1, 1, channels} : NormShape{examples, 1, channels, pixels, 1};
}

}  // namespace

void TestBatchNorm(const Scope& scope) {
  ForEachCase(scope, [&](Random& random) {
    const NormCase norm(random, AnyShape(random, 1.5e5));
    ForEachRun(scope, [&](const Backend& backend, Team& team, Memory& memory) { norm.Run(backend, team, memory); });
    if (random.OneIn(4)) ForEachRun(scope, [&](auto&... arguments) { norm.RunHuge(arguments...); });
  });
}

}  // namespace jax_xsmm
