#include "base/cpu.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <string>
#include <thread>

#ifdef __linux__
#include <sched.h>
#include <sys/syscall.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace jax_xsmm {
namespace {

#ifdef __x86_64__
bool MayUseTiles() {
#ifdef __linux__
  constexpr unsigned kBf16TileAndInt8 = 1 << 22 | 1 << 24 | 1 << 25, kTileState = 3 << 17;
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  unsigned eax, ebx, ecx, edx;
  __cpuid_count(7, 0, eax, ebx, ecx, edx);
  if ((edx & kBf16TileAndInt8) != kBf16TileAndInt8) return false;
  asm volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
  return (eax & kTileState) == kTileState && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

Isa DetectIsa() {
#define HAS __builtin_cpu_supports
  if (!(HAS("avx2") && HAS("fma") && HAS("bmi2"))) return Isa::kPortable;
  if (!(HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl"))) return Isa::kAvx2;
  if (!HAS("avx512vnni")) return Isa::kAvx512;
  if (!HAS("avx512bf16")) return Isa::kAvx512Vnni;
#undef HAS
  return MayUseTiles() ? Isa::kAmx : Isa::kAvx512Bf16;
}
#else
Isa DetectIsa() { return Isa::kPortable; }
#endif

// Cores' worth of time that the control groups above this process allow, or `cores` if that is less.
int WithinQuota(int cores) {
  const auto limit = [&](std::istream&& quota_file, std::istream&& period_file) {
    Index quota, period;  // An unlimited quota reads "max" or -1.
    if (quota_file >> quota && quota > 0 && (quota_file >> period || period_file >> period) && period > 0) {
      cores = std::min<Index>(cores, CeilDiv(quota, period));
    }
  };
  const std::string root = "/sys/fs/cgroup";
  limit(std::ifstream(root + "/cpu/cpu.cfs_quota_us"), std::ifstream(root + "/cpu/cpu.cfs_period_us"));
  std::ifstream groups("/proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    if (line.rfind("0::", 0) != 0) continue;
    for (std::string path = line.substr(3) + "/"; !path.empty();) {
      path.erase(path.rfind('/') == std::string::npos ? 0 : path.rfind('/'));
      limit(std::ifstream(root + path + "/cpu.max"), std::ifstream());
    }
  }
  return cores;
}

int AllowedCores() {
#ifdef __linux__
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

}  // namespace

Isa WidestIsa() {
  static const Isa isa = DetectIsa();
  return isa;
}

bool HasFastBf16() {
#ifdef __x86_64__
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

Index L2Bytes() {
  static const Index bytes = [] {
    Index reported = 0;
#ifdef _SC_LEVEL2_CACHE_SIZE
    reported = sysconf(_SC_LEVEL2_CACHE_SIZE);
#endif
    return reported > 0 ? std::clamp<Index>(reported, 256 << 10, 4 << 20) : 1 << 20;  // Arm reports none.
  }();
  return bytes;
}

int UsableCores() {
  static const int cores = WithinQuota(AllowedCores());
  return cores;
}

}  // namespace jax_xsmm
