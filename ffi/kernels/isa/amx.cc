// This file is built without AVX, so that it can be tested on any x86 CPU by emulating the tile instructions. They are
// written as assembly because GCC 12's intrinsics do not tell the compiler which memory they read.
#include "kernels/backend.h"
#include "kernels/tiles.h"

namespace jax_xsmm {
namespace {

struct Amx {
  static void Configure(const TileShapes& shapes) { asm volatile("ldtilecfg %0" ::"m"(shapes) : "memory"); }
  static void Release() { asm volatile("tilerelease" ::: "memory"); }

  template <int kTile>
  static void Zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(kTile));
  }

  template <int kTile>
  static void Load(const void* from, Index stride) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTile) : "memory");
  }

  template <int kTile>
  static void Store(void* to, Index stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)" ::"r"(to), "r"(stride), "i"(kTile) : "memory");
  }

  template <DotKind kKind, int kSums, int kA, int kB>
  static void Multiply() {
    if constexpr (kKind == DotKind::kBf16) {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kA), "i"(kB));
    } else if constexpr (kKind == DotKind::kUnsignedBytes) {
      asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kA), "i"(kB));
    } else {
      asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kA), "i"(kB));
    }
  }
};

constexpr DotKernel kDots[] = {TileKernel<Amx, DotKind::kBf16>(Format::kBf16Pairs),
                               TileKernel<Amx, DotKind::kUnsignedBytes>(Format::kBytes),
                               TileKernel<Amx, DotKind::kSignedBytes>(Format::kBytes)};

}  // namespace

namespace isa {
extern constinit const InstructionSet amx = {
    .name = "amx", .needs = kAvx2 | kAvx512 | kAvx512Vnni | kAvx512Bf16 | kAmx, .dots = kDots};
}

}  // namespace jax_xsmm
