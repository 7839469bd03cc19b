// The fastest that the machine goes, for the instruction set that this file is compiled for.
//
//   ceiling best|now THREADS float32|bfloat16   prints the FLOP/s of a register-only multiply-add loop
//   ceiling best|now THREADS copy BYTES         prints the bytes copied per second

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <string>
#include <thread>
#include <vector>

#ifdef __AVX512BF16__
#include <immintrin.h>
#endif

namespace {

// Enough independent sums to hide the latency, and few enough to stay in registers.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kSums = 24;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kSums = 12;
#else
constexpr int kLanes = 4, kSums = 12;
#endif
constexpr long kIterations = 1'000'000;
constexpr int kRounds = 8;

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));

// Volatile, so that the compiler can neither work out the loop nor drop it.
volatile float unknown = 0.5f;
thread_local volatile float sink;

// On a shared host the cores differ in speed from moment to moment.
bool wants_best;

// Runs `work(thread)` on all threads at once, several times. Returns the shortest time, or else the time that they
// would take on average if the faster ones took over from the slower.
template <typename Work>
double Seconds(int threads, Work work) {
  using Clock = std::chrono::steady_clock;
  std::atomic<int> arrivals = 0;
  std::vector<Clock::time_point> starts(kRounds * threads), ends(kRounds * threads);
  std::vector<std::thread> pool;
  for (int thread = 0; thread < threads; ++thread) {
    pool.emplace_back([&, thread] {
      for (int round = 0; round < kRounds; ++round) {
        ++arrivals;
        while (arrivals < (round + 1) * threads) std::this_thread::yield();
        starts[round * threads + thread] = Clock::now();
        work(thread);
        ends[round * threads + thread] = Clock::now();
      }
    });
  }
  for (std::thread& thread : pool) thread.join();

  if (!wants_best) {
    double speed = 0;
    for (size_t i = 0; i < starts.size(); ++i) speed += 1 / std::chrono::duration<double>(ends[i] - starts[i]).count();
    return starts.size() / speed;
  }
  auto best = Clock::duration::max();
  for (int first = 0; first < kRounds * threads; first += threads) {
    const auto start = *std::min_element(starts.begin() + first, starts.begin() + first + threads);
    const auto end = *std::max_element(ends.begin() + first, ends.begin() + first + threads);
    best = std::min(best, end - start);
  }
  return std::chrono::duration<double>(best).count();
}

template <typename MultiplyAdd>
double FlopsPerSecond(int threads, int products_per_lane, MultiplyAdd multiply_add) {
  const double seconds = Seconds(threads, [&](int) {
    const Vector factor = Vector{} + unknown;
    Vector sums[kSums];
#pragma GCC unroll 32
    for (int i = 0; i < kSums; ++i) sums[i] = Vector{} + unknown;
    for (long iteration = 0; iteration < kIterations; ++iteration) {
#pragma GCC unroll 32
      for (int i = 0; i < kSums; ++i) sums[i] = multiply_add(sums[i], factor);
    }
    Vector total = {};
#pragma GCC unroll 32
    for (int i = 0; i < kSums; ++i) total += sums[i];
    for (int lane = 0; lane < kLanes; ++lane) sink = total[lane];
  });
  return 2.0 * products_per_lane * kLanes * kSums * kIterations * threads / seconds;
}

double Float32FlopsPerSecond(int threads) {
  return FlopsPerSecond(threads, 1, [](Vector sum, Vector factor) { return sum * factor + factor; });
}

double Bfloat16FlopsPerSecond(int threads) {
#ifdef __AVX512BF16__
  return FlopsPerSecond(threads, 2, [](Vector sum, Vector pairs) -> Vector {
    return _mm512_dpbf16_ps(sum, reinterpret_cast<__m512bh>(pairs), reinterpret_cast<__m512bh>(pairs));
  });
#else
  return Float32FlopsPerSecond(threads);
#endif
}

double CopiedBytesPerSecond(int threads, size_t bytes) {
  const size_t share = std::max<size_t>(bytes / threads, 1);
  std::vector<char> from(share * threads, 1), to(share * threads, 0);
  const double seconds =
      Seconds(threads, [&](int thread) { std::memcpy(&to[thread * share], &from[thread * share], share); });
  return share * threads / seconds;
}

}  // namespace

int main(int argc, char** argv) {
  const std::string what = argc > 3 ? argv[3] : "";
  wants_best = argc > 1 && std::string(argv[1]) == "best";
  if (what == "float32") {
    std::printf("%g\n", Float32FlopsPerSecond(std::stoi(argv[2])));
  } else if (what == "bfloat16") {
    std::printf("%g\n", Bfloat16FlopsPerSecond(std::stoi(argv[2])));
  } else if (what == "copy" && argc > 4) {
    std::printf("%g\n", CopiedBytesPerSecond(std::stoi(argv[2]), std::stoull(argv[4])));
  } else {
    std::fprintf(stderr, "usage: ceiling best|now THREADS float32|bfloat16|copy BYTES\n");
    return 2;
  }
}
