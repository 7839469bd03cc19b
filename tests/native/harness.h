// What the tests share: failures, seeded cases, and the ways in which each case is run.
#pragma once

#include <array>
#include <functional>
#include <initializer_list>
#include <random>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/team.h"
#include "buffer.h"

namespace jax_xsmm {

// The codes in exported programs.
constexpr Activation::Code kSigmoid{2}, kTanh{3}, kGelu{4}, kSilu{5}, kExactGelu{6};
constexpr Activation::Code kGatedClip{9}, kLeaky{10}, kExponentialLinear{11}, kSoftplus{12}, kMish{13};

inline bool KeepsInput(Activation activation) { return activation >= kGelu && activation != Activation::kBounded; }

[[noreturn]] inline void Fail(const std::string& message) { throw std::runtime_error(message); }
inline void Expect(bool condition, const char* message) {
  if (!condition) Fail(message);
}

// The standard's distributions differ between libraries, so only its engine is used.
class Random {
 public:
  explicit Random(int seed) : engine_(seed) {}

  Index Below(Index end) { return engine_() % end; }
  bool OneIn(Index chances) { return Below(chances) == 0; }
  bool Coin() { return OneIn(2); }
  template <class T>
  T Pick(std::initializer_list<T> choices) {
    return choices.begin()[Below(choices.size())];
  }
  Type FloatType() { return Pick({Type::kF32, Type::kBf16}); }
  // Those with kinks are only for tests whose oracle knows which side of one a sum has fallen on.
  Activation AnyActivation(bool kinks = false);

  Array Floats(Index count, Type type = Type::kF32, double reach = 1, double centre = 0);
  Array Integers(Index count, Type type, Index low, Index high);
  Array Bytes(Index count, Type type) {
    return type == Type::kS8 ? Integers(count, type, -128, 127) : Integers(count, type, 0, 255);
  }
  std::optional<Array> Maybe(Array array) { return OneIn(3) ? std::nullopt : std::optional(std::move(array)); }

  // Sizes around the widths of vectors, tiles and blocks, whose product is at most `limit`. A few are zero.
  template <size_t kCount>
  std::array<Index, kCount> Sizes(double limit) {
    for (std::array<Index, kCount> sizes;;) {
      double product = 1;
      for (Index& size : sizes) product *= size = AwkwardSize();
      if (product > limit) continue;
      if (OneIn(12)) sizes[Below(kCount)] = 0;
      return sizes;
    }
  }

 private:
  Index AwkwardSize();

  std::mt19937_64 engine_;
};

const Backend& BackendNamed(const std::string& name);

// How much to test, and on what.
struct Scope {
  std::vector<const Backend*> backends;
  int cases;
  double work;  // Multiply-adds of the largest case.
  Index gap;    // See Memory.
};

// Calls test(random) for each seed, which a failure then names.
void ForEachCase(const Scope& scope, const std::function<void(Random&)>& test);

// Calls `run` on every backend: alone, with helpers, and with helpers that come too late, against each guard page.
// Then several callers crowd a small pool, so `run` must be safe to call from many threads.
void ForEachRun(const Scope& scope, const std::function<void(const Backend&, Team&, Memory&)>& run);

struct ValueAndSlope {
  double value, slope;
};
ValueAndSlope Activated(Activation activation, double z);

// Each [rows, columns] matrix of a stack as [columns, rows].
Values Transposed(const Values& stack, Index rows, Index columns);

// [rows, depth] times [depth, columns], either of which may be stored as its transpose.
enum class Transpose { kNeither, kLeft, kRight };
Values MatrixProduct(const Values& left, const Values& right, Index rows, Index depth, Index columns,
                     Transpose transpose = Transpose::kNeither);

void TestAttention(const Scope& scope);
void TestBatchNorm(const Scope& scope);
void TestBlocking(const Scope& scope);
void TestBrgemm(const Scope& scope);
void TestCores(const Scope& scope);
void TestDense(const Scope& scope);
void TestGemm(const Scope& scope);
void TestRecurrent(const Scope& scope);
void TestRowNorm(const Scope& scope);
void TestScans(const Scope& scope);
void TestSparse(const Scope& scope);
void TestTeam(const Scope& scope);
void TestTiles(const Scope& scope);
void TestWindows(const Scope& scope);

}  // namespace jax_xsmm
