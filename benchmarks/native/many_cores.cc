// The work that a plan for many threads adds: float32 steps are planned for 64 and for one, and both run on one core.
#include <cmath>
#include <cstdio>

#include "steps.h"

namespace jax_xsmm {
namespace {

constexpr int kThreads = 64, kRounds = 30;

void Report(const char* name, const Step& step) {
  const auto seconds = [&](int threads) {
    const auto never_help = [](std::function<void()>) {};
    Team team(never_help, threads);
    return Seconds([&] { step.run(team); });
  };
  double one = INFINITY, many = INFINITY;
  for (int round = 0; round < kRounds; ++round) {
    one = std::min(one, seconds(1)), many = std::min(many, seconds(kThreads));
  }
  std::printf("| %s | %.2f | %.2f | %.2f |\n", name, 1e3 * one, 1e3 * many, many / one);
}

}  // namespace
}  // namespace jax_xsmm

int main() {
  using namespace jax_xsmm;
  FlushDenormals();
  std::printf("| step | ms, planned for one thread | ms, for %d | ratio |\n| --- | ---: | ---: | ---: |\n", kThreads);
  const auto steps = [] { return Steps(DefaultBackend(), Type::kF32); };
  Report("dense 1344 x 1024 x 1024", steps().OfDense(1344, 1024, 1024));
  Report("dense 8192 x 256 x 256", steps().OfDense(8192, 256, 256));
  Report("LSTM 50 x 64 x 256 x 256", steps().OfCell("lstm", 50, 64, 256));
  Report("GRU 50 x 64 x 256 x 256", steps().OfCell("gru", 50, 64, 256));
  Report("convolution 32 x 32 x 32 x 64, stride 2", steps().OfConv(32, 32, 64, 2));
  Report("convolution 32 x 32 x 32 x 64, by Winograd", steps().OfConv(32, 32, 64, 1));
  Report("convolution 32 x 8 x 8 x 256, by Winograd", steps().OfConv(32, 8, 256, 1));
}
