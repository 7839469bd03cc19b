#include "harness.h"

#include <cmath>
#include <future>
#include <numbers>

#include "pool.h"

namespace jax_xsmm {

Array Random::Floats(Index count, Type type, double reach, double centre) {
  Array array{type, Values(count)};
  for (double& value : array.values) value = Rounded(centre + reach * ((engine_() >> 11) * 0x1p-52 - 1), type);
  return array;
}

Array Random::Integers(Index count, Type type, Index low, Index high) {
  Array array{type, Values(count)};
  for (double& value : array.values) value = low + Below(high - low + 1);
  return array;
}

Index Random::AwkwardSize() {
  return Pick({1,  1,  2,  3,  4,  5,  7,  8,   12,  13,  15,  16,  17,   23,  31,
               32, 33, 48, 63, 64, 65, 97, 128, 131, 200, 257, 515, 1030, 4099});
}

const Backend& BackendNamed(const std::string& name) {
  for (const Backend& backend : Backends()) {
    if (backend.set().name == name) return backend;
  }
  Fail("there is no backend named " + name);
}

void ForEachCase(const Scope& scope, const std::function<void(Random&)>& test) {
  for (int seed = 0; seed < scope.cases; ++seed) {
    try {
      Random random(seed);
      test(random);
    } catch (const std::exception& failure) {
      Fail("seed " + std::to_string(seed) + ": " + failure.what());
    }
  }
}

void ForEachRun(const Scope& scope, const std::function<void(const Backend&, Team&, Memory&)>& run) {
  const auto once = [&](const Backend& backend, const Pool& pool, int threads, Edge edge) {
    try {
      Memory memory(edge, scope.gap);
      Team team(pool, threads);
      run(backend, team, memory);
      memory.CheckSentinels();
    } catch (const std::exception& failure) {
      Fail(std::string(backend.set().name) + " on " + std::to_string(threads) + " threads: " + failure.what());
    }
  };
  const Pool pool(2);
  for (const Backend* backend : scope.backends) {
    once(*backend, pool, 1, Edge::kBack);
    once(*backend, pool, 3, Edge::kFront);
    once(*backend, Pool(0), 7, Edge::kBack);
  }
  std::vector<std::future<void>> callers;
  for (int caller = 0; caller < 3; ++caller) {
    const auto call =
        std::make_shared<std::packaged_task<void()>>([&] { once(*scope.backends.back(), pool, 4, Edge::kBack); });
    callers.push_back(call->get_future());
    pool([call] { (*call)(); });
  }
  for (std::future<void>& caller : callers) caller.get();
}

Activation Random::AnyActivation(bool kinks) {
  if (!kinks || Coin()) return OneIn(5) ? Pick({kSoftplus, kMish}) : Activation::Code(Below(kExactGelu + 1));
  Activation activation = Pick({Activation::kBounded, Activation::kClip, kGatedClip, kLeaky, kExponentialLinear});
  activation.constants = {.offset = Pick({0.f, 0.75f}), .low = 0, .high = 1.5f, .factor = Pick({1.f, 0.25f})};
  if (activation != kGatedClip && Coin()) activation.constants.low = -0.5f;
  return activation;
}

ValueAndSlope Activated(Activation activation, double z) {
  const auto [offset, low, high, factor, slope_at_low, slope_at_high] = activation.constants;
  const double clip = factor * std::clamp<double>(z + offset, low, high);
  const double clip_slope = z + offset > low && z + offset < high ? factor : 0;
  const double sigmoid = 1 / (1 + std::exp(-z));
  switch (int(activation)) {
    case int(Activation::kRelu):
      return {z > 0 ? z : 0, z > 0 ? 1.0 : 0.0};
    case int(kSigmoid):
      return {sigmoid, sigmoid * (1 - sigmoid)};
    case int(kTanh):
      return {std::tanh(z), 1 - std::tanh(z) * std::tanh(z)};
    case int(kGelu): {
      const double factor = std::sqrt(2 / std::numbers::pi), cubic = 0.044715 * z * z;
      const double t = std::tanh(factor * z * (1 + cubic));
      return {z * (1 + t) / 2, (1 + t) / 2 + z * (1 - t * t) / 2 * factor * (1 + 3 * cubic)};
    }
    case int(kSilu):
      return {z * sigmoid, sigmoid * (1 + z * (1 - sigmoid))};
    case int(kExactGelu): {
      const double cumulative = std::erfc(-z / std::numbers::sqrt2) / 2;
      return {z * cumulative, cumulative + z * std::exp(-z * z / 2) / std::sqrt(2 * std::numbers::pi)};
    }
    case int(Activation::kBounded):
      return {std::clamp<double>(z, low, high), z > low && z < high ? 1.0 : 0.0};
    case int(Activation::kClip):
      return {clip, clip_slope};
    case int(kGatedClip):
      return {z * clip, clip + z * clip_slope};
    case int(kLeaky):
      return {z > 0 ? z : factor * z, z > 0 ? 1 : z == 0 ? slope_at_low : factor};
    case int(kExponentialLinear):
      return {z > 0 ? z : factor * std::expm1(z), z > 0 ? 1 : factor * std::exp(z)};
    case int(kSoftplus):
      return {std::max(z, 0.0) + std::log1p(std::exp(-std::abs(z))), sigmoid};
    case int(kMish): {
      const double t = std::tanh(Activated(kSoftplus, z).value);
      return {z * t, t + z * (1 - t * t) * sigmoid};
    }
    default:
      return {z, 1};
  }
}

Values Transposed(const Values& stack, Index rows, Index columns) {
  Values result(stack.size());
  for (Index i = 0, size = rows * columns; i < Index(stack.size()); ++i) {
    result[i / size * size + i % columns * rows + i % size / columns] = stack[i];
  }
  return result;
}

Values MatrixProduct(const Values& left, const Values& right, Index rows, Index depth, Index columns,
                     Transpose transpose) {
  Values product(rows * columns);
  for (Index row = 0; row < rows; ++row) {
    for (Index k = 0; k < depth; ++k) {
      const double factor = left[transpose == Transpose::kLeft ? k * rows + row : row * depth + k];
      for (Index column = 0; column < columns; ++column) {
        product[row * columns + column] +=
            factor * right[transpose == Transpose::kRight ? column * depth + k : k * columns + column];
      }
    }
  }
  return product;
}

}  // namespace jax_xsmm
