#include "base/cpu.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <utility>

#ifdef __linux__
#include <sys/auxv.h>
#include <sys/syscall.h>
#endif
#ifdef __APPLE__
#include <sys/sysctl.h>
#endif
#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace jax_xsmm {
namespace {

#ifdef __APPLE__
Index SystemValue(const char* name) {
  Index value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 ? value : 0;
}

Index ReportedL2Bytes() {
  return SystemValue("hw.perflevel0.l2cachesize") / std::max<Index>(SystemValue("hw.perflevel0.cpusperl2"), 1);
}
#else
Index ReportedL2Bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const Index bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;  // On Arm, only the kernel knows.
#endif
  Index kibibytes = 0;
  std::ifstream("/sys/devices/system/cpu/cpu0/cache/index2/size") >> kibibytes;
  return kibibytes << 10;
}
#endif

#ifdef __x86_64__
// The permission enlarges the whole process's signal frames, so it is not asked for if another backend is chosen.
bool MayUseTiles() {
#ifdef __linux__
  if (const char* chosen = std::getenv("JAX_XSMM_ISA"); chosen && *chosen && std::strcmp(chosen, "amx")) return false;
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
#elif defined(__aarch64__) && defined(__APPLE__)
Features DetectFeatures() {
  return kNeon | (SystemValue("hw.optional.arm.FEAT_DotProd") ? kNeonDot : Feature{}) |
         (SystemValue("hw.optional.arm.FEAT_BF16") ? kNeonBf16 : Feature{});
}
#elif defined(__aarch64__) && defined(__linux__)
Features DetectFeatures() {
  const bool dot = getauxval(AT_HWCAP) >> 20 & 1, bf16 = getauxval(AT_HWCAP2) >> 14 & 1;  // ASIMDDP and BF16.
  return kNeon | dot * kNeonDot | bf16 * kNeonBf16;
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
    const Index reported = ReportedL2Bytes();
    return reported > 0 ? std::clamp<Index>(reported, 256 << 10, 4 << 20) : 1 << 20;
  }();
  return bytes;
}

}  // namespace jax_xsmm
