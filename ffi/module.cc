// The Python extension: the targets to register, and the settings that they run under.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <string>
#include <vector>

#include "base/cores.h"
#include "kernels/backend.h"
#include "xla/targets.h"

namespace jax_xsmm {
namespace {

namespace nb = nanobind;

constexpr const char* kIsaNames[] = {"portable", "avx2", "avx512", "avx512_vnni", "avx512_bf16", "amx"};

std::vector<std::string> AvailableIsas() { return {kIsaNames, kIsaNames + static_cast<int>(WidestIsa()) + 1}; }

void UseIsa(const std::string& name) {
  const std::vector<std::string> available = AvailableIsas();
  const auto found = std::find(available.begin(), available.end(), name);
  if (found == available.end()) throw nb::value_error(("this CPU has no instruction set named " + name).c_str());
  CurrentSettings().isa = static_cast<Isa>(found - available.begin());
}

}  // namespace

NB_MODULE(_extension, module) {
  CurrentSettings().isa = DefaultIsa();
  CurrentSettings().threads = UsableCores();

  module.def("targets", [] {
    nb::dict targets;
    for (const auto& [name, handler] : Targets()) targets[name] = nb::capsule(handler);
    return targets;
  });
  module.def("known_isas", [] { return std::vector<std::string>(std::begin(kIsaNames), std::end(kIsaNames)); });
  module.def("available_isas", AvailableIsas);
  module.def("isa", [] { return kIsaNames[static_cast<int>(CurrentSettings().isa.load())]; });
  module.def("use_isa", UseIsa);
  module.def("threads", [] { return CurrentSettings().threads.load(); });
  module.def("limit_threads", [](int limit) { CurrentSettings().threads = std::clamp(limit, 1, UsableCores()); });
}

}  // namespace jax_xsmm
