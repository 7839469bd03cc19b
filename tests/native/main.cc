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

std::vector<Isa> IsasBetween(Isa first, Isa last) {
  std::vector<Isa> isas;
  for (int isa = int(first); isa <= int(last); ++isa) isas.push_back(Isa(isa));
  return isas;
}

#ifdef HAS_EMULATOR
// The backends that add only BF16 and tile instructions to AVX-512 VNNI. Each trap takes microseconds.
void TestEmulatedLayers(const Scope& scope) {
  if (WidestIsa() < Isa::kAvx512Vnni) {
    std::puts("no layers were emulated: that takes AVX-512 VNNI");
    return;
  }
  const Emulator emulator;
  for (const auto test : {TestDense, TestBrgemm, TestRecurrent}) {
    const Traps before = emulator.traps();
    test({{Isa::kAvx512Bf16, Isa::kAmx}, scope.cases / 3, 4e4, scope.gap});
    Expect(WidestIsa() >= Isa::kAvx512Bf16 || emulator.traps().vectors > before.vectors, "no BF16 instruction ran");
    Expect(WidestIsa() >= Isa::kAmx || emulator.traps().tiles > before.tiles, "no tile instruction ran");
  }
}
#endif

constexpr std::pair<const char*, void (*)(const Scope&)> kTests[] = {
    {"cores", TestCores},         {"team", TestTeam},
    {"blocking", TestBlocking},   {"dense", TestDense},
    {"brgemm", TestBrgemm},       {"batch_norm", TestBatchNorm},
    {"recurrent", TestRecurrent},
#ifdef HAS_EMULATOR
    {"tiles", TestTiles},         {"emulated", TestEmulatedLayers},
#endif
};

int Main(std::set<std::string> arguments) {
  const bool brief = arguments.erase("--brief"), gap = arguments.erase("--gap"), all = arguments.empty();
  const Scope scope{IsasBetween(Isa::kPortable, WidestIsa()), brief ? 60 : 200, brief ? 1e6 : 5e6, gap ? 32 : 0};
  std::setvbuf(stdout, nullptr, _IONBF, 0);  // A crash must not lose the name of its test.
  std::printf("widest backend: %s\n", kIsaNames[int(WidestIsa())]);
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
