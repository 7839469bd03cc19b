#include "base/cpu.h"

#include <unistd.h>

#include <algorithm>
#include <utility>

#ifdef __linux__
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

Features DetectFeatures() {
#define HAS __builtin_cpu_supports
  const std::pair<Feature, bool> found[] = {
      {kAvx2, HAS("avx2") && HAS("fma") && HAS("bmi2")},
      {kAvx512, HAS("avx512f") && HAS("avx512bw") && HAS("avx512dq") && HAS("avx512vl")},
      {kAvx512Vnni, HAS("avx512vnni")},
      {kAvx512Vbmi2, HAS("avx512vbmi2")},
      {kAvx512Bf16, HAS("avx512bf16")},
      {kFastBf16, __builtin_cpu_is("amd")},
      {kAmx, HAS("avx512f") && MayUseTiles()}};
#undef HAS
  Features features = 0;
  for (const auto& [feature, has] : found) features |= has * feature;
  return features;
}
#else
Features DetectFeatures() { return 0; }
#endif

}  // namespace

Features CpuFeatures() {
  static const Features features = DetectFeatures();
  return features;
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

}  // namespace jax_xsmm
