// native_tests [--brief] [--gap] [TEST...] runs the named tests, or all of them.
//
// --brief takes fewer and smaller cases, for sanitizers and emulated CPUs.
// --gap leaves a vector's width after each buffer, for QEMU, whose masked loads read the masked lanes too.
#include <cstdio>
#include <set>
#include <string>
#include <utility>

#include "harness.h"
#ifdef HAS_EMULATOR
#include "emulator.h"
#endif

namespace jax_xsmm {
namespace {

std::vector<const Backend*> AvailableBackends() {
  std::vector<const Backend*> backends;
  for (const Backend& backend : Backends()) {
    if (backend.IsAvailable()) backends.push_back(&backend);
  }
  return backends;
}

#ifdef HAS_EMULATOR
// The backends that add only BF16 and tile instructions to AVX-512 VNNI. Each trap takes microseconds.
void TestEmulatedLayers(const Scope& scope) {
  if (!BackendNamed("avx512_vnni").IsAvailable()) {
    std::puts("no layers were emulated: that takes AVX-512 VNNI");
    return;
  }
  const Emulator emulator;
  for (const auto test : {TestDense, TestBrgemm, TestRecurrent, TestWindows, TestAttention}) {
    const Traps before = emulator.traps();
    test({{&BackendNamed("avx512_bf16"), &BackendNamed("amx")}, scope.cases / 3, 4e4, scope.gap});
    Expect(Includes(CpuFeatures(), kAvx512Bf16) || emulator.traps().vectors > before.vectors,
           "no BF16 instruction ran");
    Expect(Includes(CpuFeatures(), kAmx) || emulator.traps().tiles > before.tiles, "no tile instruction ran");
  }
}
#endif

constexpr std::pair<const char*, void (*)(const Scope&)> kTests[] = {
    {"cores", TestCores},         {"team", TestTeam},
    {"blocking", TestBlocking},   {"dense", TestDense},
    {"brgemm", TestBrgemm},       {"batch_norm", TestBatchNorm},
    {"recurrent", TestRecurrent}, {"gemm", TestGemm},
    {"windows", TestWindows},     {"row_norm", TestRowNorm},
    {"scans", TestScans},         {"sparse", TestSparse},
    {"attention", TestAttention},
#ifdef HAS_EMULATOR
    {"tiles", TestTiles},         {"emulated", TestEmulatedLayers},
#endif
};

int Main(std::set<std::string> arguments) {
  const bool brief = arguments.erase("--brief"), gap = arguments.erase("--gap"), all = arguments.empty();
  const Scope scope{AvailableBackends(), brief ? 60 : 200, brief ? 1e6 : 5e6, gap ? 32 : 0};
  std::setvbuf(stdout, nullptr, _IONBF, 0);  // A crash must not lose the name of its test.
  std::printf("widest backend: %s\n", scope.backends.back()->set().name);
  bool passed = true;
  for (const auto& [name, test] : kTests) {
    if (!all && !arguments.erase(name)) continue;
    std::printf("%s: ", name);
    try {
      test(scope);
      std::puts("passed");
    } catch (const std::exception& failure) {
      std::printf("FAILED: %s\n", failure.what());
      passed = false;
    }
  }
  for (const std::string& name : arguments) std::printf("there is no test named %s\n", name.c_str());
  return passed && arguments.empty() ? 0 : 1;
}

}  // namespace
}  // namespace jax_xsmm

int main(int count, char** arguments) { return jax_xsmm::Main({arguments + 1, arguments + count}); }
