// Models the share of AMX's peak that bfloat16 training steps can reach, on one core of a CPU with AVX512_BF16.
//
// The layers run as they would on AMX, but each tile product is a chain of integer instructions that takes its 16
// cycles, and tile loads and stores are left out. Only what a kernel issues among its tiles can overlap them.
#include <emmintrin.h>

#include <cmath>
#include <cstdio>

#include "kernels/tiles.h"
#include "steps.h"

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
  double best = INFINITY;
  for (int round = 0; round < kRounds; ++round) best = std::min(best, Seconds(body));
  return best;
}

// Each multiplication waits three cycles for the one before.
double CyclesPerSecond() {
  constexpr Index kCount = 1 << 20;
  return 3 * kCount / BestSeconds([] {
           for (Index i = 0, product = 1; i < kCount; ++i) asm volatile("imul %0, %0" : "+r"(product));
         });
}

// A step has three products for each of the forward pass.
void Report(const char* name, const Step& step) {
  Team alone;
  const double cycles = BestSeconds([&] { step.run(alone); }) * CyclesPerSecond();
  const double peak = kCyclesPerProduct * 3 * step.forward_multiply_adds / kMultiplyAddsPerProduct;
  std::printf("| %s | %.2f | %.2f | %.0f%% |\n", name, peak / 1e6, cycles / 1e6, 100 * peak / cycles);
}

}  // namespace
}  // namespace jax_xsmm

int main() {
  using namespace jax_xsmm;
  Backend backend = *std::ranges::find(Backends(), std::string_view("avx512_bf16"),
                                       [](const Backend& backend) { return backend.set().name; });
  if (!backend.IsAvailable()) return std::fputs("The model of AMX needs a CPU with AVX512_BF16.\n", stderr), 1;
  DotKernel tiles = TileKernel<ModelledTiles, DotKind::kBf16>(Format::kBf16Pairs);
  tiles.run = ModelledDot;
  backend.Add(tiles);
  FlushDenormals();
  std::puts("| step | Mcycles at AMX's peak | Mcycles, modelled | share of the peak, modelled |");
  std::puts("| --- | ---: | ---: | ---: |");
  const auto steps = [&] { return Steps(backend, Type::kBf16); };
  Report("dense 1344 x 1024 x 1024", steps().OfDense(1344, 1024, 1024));
  Report("dense 1344 x 100 x 1024", steps().OfDense(1344, 100, 1024));
  Report("LSTM 50 x 64 x 256 x 256", steps().OfCell("lstm", 50, 64, 256));
  Report("LSTM 100 x 32 x 64 x 64", steps().OfCell("lstm", 100, 32, 64));
}
