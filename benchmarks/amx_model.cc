// Models the share of AMX's peak that bfloat16 training steps can reach, on one core of a CPU with AVX512_BF16.
//
// The layers run as they would on AMX, but each tile product is a chain of integer instructions that takes its 16
// cycles, and tile loads and stores are left out. Only what a kernel issues among its tiles can overlap them.
#include <emmintrin.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <deque>
#include <random>
#include <string_view>

#include "base/scratch.h"
#include "kernels/tiles.h"
#include "layers/dense/dense.h"
#include "layers/recurrent/recurrent.h"

namespace jax_xsmm {
namespace {

constexpr double kCyclesPerProduct = 16, kMultiplyAddsPerProduct = 16 * 16 * 32;
constexpr int kRounds = 100;

struct ModelledTiles {
  // Whatever a tile instruction would have read must still be made.
  static void Use(const void* memory) { asm volatile("" ::"r"(memory) : "memory"); }
  static void Configure(const TileShapes& shapes) { Use(&shapes); }
  static void Release() { _mm_lfence(); }
  template <int>
  static void Zero() {}
  template <int>
  static void Load(const void* from, Index) {
    Use(from);
  }
  template <int>
  static void Store(void* to, Index) {
    Use(to);
  }
  template <DotKind, int, int, int>
  static void Multiply() {
    asm volatile(".rept 5; imul %%r15, %%r15; .endr; rol $1, %%r15" ::: "r15", "cc");
  }
};

// This file is built to leave r15 to the products, but its callers are not.
void ModelledDot(const Dot& dot) {
  Index saved;
  asm volatile("mov %%r15, %0" : "=r"(saved));
  TileDot<ModelledTiles, DotKind::kBf16>(dot);
  asm volatile("mov %0, %%r15" ::"r"(saved));
}

double BestSeconds(FunctionRef<void()> body) {
  std::chrono::duration<double> best = std::chrono::hours(1);
  for (int round = 0; round < kRounds; ++round) {
    const auto start = std::chrono::steady_clock::now();
    body();
    best = std::min<decltype(best)>(best, std::chrono::steady_clock::now() - start);
  }
  return best.count();
}

// Each multiplication waits three cycles for the one before.
double CyclesPerSecond() {
  constexpr Index kCount = 1 << 20;
  return 3 * kCount / BestSeconds([] {
           for (Index i = 0, product = 1; i < kCount; ++i) asm volatile("imul %0, %0" : "+r"(product));
         });
}

class Model {
 public:
  explicit Model(const Backend& vectors) : backend_(vectors) {
    tiles_.run = ModelledDot;
    backend_.Add(tiles_);
  }

  void DenseStep(Index rows, Index inputs, Index outputs) {
    const Pointer y = Array(rows * outputs), bias = Array(outputs, Type::kF32);
    const Operand kernel = Operand::ByColumns({Array(inputs * outputs), outputs});
    const Dense forward{rows,
                        inputs,
                        outputs,
                        Type::kBf16,
                        Array(rows * inputs),
                        kernel,
                        {.bias = bias.as<float>(), .activation = Activation::kRelu}};
    Dense backward = forward;
    backward.epilogue.kept = {y, outputs};
    const DenseGradients gradients{
        Array(rows * outputs), Array(rows * inputs), Array(inputs * outputs), {.dbias = Array(outputs, Type::kF32)}};
    std::printf("| dense %ld x %ld x %ld ", rows, inputs, outputs);
    Report(rows * inputs * outputs, [&] {
      DenseForward(backend_, team_, forward, y);
      DenseBackward(backend_, team_, backward, gradients);
    });
  }

  void LstmStep(Index steps, Index rows, Index size) {
    const Cell& cell = *std::ranges::find(backend_.cells, std::string_view("lstm"), &Cell::name);
    const Index width = cell.gates * size, elements = steps * rows * size;
    const auto floats = [&](Index count) { return Array(count, Type::kF32).as<float>(); };
    const auto kernel = [&] { return Operand::ByColumns({Array(size * width), width}); };
    const Recurrent layer{cell,
                          {},
                          Type::kBf16,
                          false,
                          false,
                          rows,
                          steps,
                          size,
                          size,
                          Array(elements),
                          kernel(),
                          kernel(),
                          nullptr,
                          nullptr,
                          nullptr,
                          Array(elements),
                          floats(cell.slots * elements)};
    RecurrentForwardArrays arrays{};
    arrays.bias = floats(width), arrays.final_h = floats(rows * size);
    RecurrentGradients gradients{};
    gradients.dh = Array(elements), gradients.dx = Array(elements), gradients.dbias = Array(width, Type::kF32);
    gradients.dkernel = Array(size * width), gradients.drecurrent_kernel = Array(size * width);
    std::printf("| LSTM %ld x %ld x %ld x %ld ", steps, rows, size, size);
    Report(2 * elements * width, [&] {
      RecurrentForward(backend_, team_, layer, arrays);
      RecurrentBackward(backend_, team_, layer, gradients);
    });
  }

 private:
  Pointer Array(Index size, Type type = Type::kBf16) {
    std::vector<float> values(size);
    std::ranges::generate(values, [&] { return std::normal_distribution<float>()(random_); });
    const Pointer array = arrays_.emplace_back(size, type).pointer();
    backend_.convert({{values.data()}}, {array}, 1, size);
    return array;
  }

  // A step has three products for each of the forward pass.
  void Report(double forward_multiply_adds, FunctionRef<void()> step) {
    const double cycles = BestSeconds(step) * CyclesPerSecond();
    const double peak = kCyclesPerProduct * 3 * forward_multiply_adds / kMultiplyAddsPerProduct;
    std::printf("| %.2f | %.2f | %.0f%% |\n", peak / 1e6, cycles / 1e6, 100 * peak / cycles);
  }

  DotKernel tiles_ = TileKernel<ModelledTiles, DotKind::kBf16>(Format::kBf16Pairs);
  Backend backend_;
  Team team_;
  std::mt19937 random_;
  std::deque<Scratch> arrays_;
};

}  // namespace
}  // namespace jax_xsmm

int main() {
  using namespace jax_xsmm;
  const Backend& vectors = *std::ranges::find(Backends(), std::string_view("avx512_bf16"),
                                              [](const Backend& backend) { return backend.set().name; });
  if (!vectors.IsAvailable()) return std::fputs("The model of AMX needs a CPU with AVX512_BF16.\n", stderr), 1;
  _mm_setcsr(_mm_getcsr() | 0x8040);  // Flushes denormal numbers to zero, as XLA does.
  std::puts("| step | Mcycles at AMX's peak | Mcycles, modelled | share of the peak, modelled |");
  std::puts("| --- | ---: | ---: | ---: |");
  Model(vectors).DenseStep(1344, 1024, 1024);
  Model(vectors).DenseStep(1344, 100, 1024);
  Model(vectors).LstmStep(50, 64, 256);
  Model(vectors).LstmStep(100, 32, 64);
}
