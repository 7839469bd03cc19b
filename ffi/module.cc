// The Python extension: the targets to register, what the kernels offer, and the settings that they run under.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <string>
#include <vector>

#include "base/cores.h"
#include "base/scratch.h"
#include "kernels/backend.h"
#include "xla/targets.h"

namespace jax_xsmm {
namespace {

namespace nb = nanobind;

std::vector<std::string> IsaNames(bool only_available) {
  std::vector<std::string> names;
  for (const Backend& backend : Backends()) {
    if (!only_available || backend.IsAvailable()) names.push_back(backend.set().name);
  }
  return names;
}

void UseIsa(const std::string& name) {
  const auto found = std::find_if(Backends().begin(), Backends().end(),
                                  [&](const Backend& one) { return one.IsAvailable() && one.set().name == name; });
  if (found == Backends().end()) throw nb::value_error(("this CPU has no instruction set named " + name).c_str());
  CurrentSettings().backend = &*found;
}

// Each list is in the order of the codes.
nb::list DescribeActivations() {
  nb::list activations;
  for (const auto& [name, keeps_input, rectifies, has_constants] : DefaultBackend().activations) {
    activations.append(nb::make_tuple(name ? nb::cast(name) : nb::none(), keeps_input, rectifies, has_constants));
  }
  return activations;
}

nb::list DescribeCells() {
  nb::list cells;
  for (const Cell& cell : DefaultBackend().cells) {
    nb::list phases;
    for (const Phase& phase : cell.phases) phases.append(nb::make_tuple(phase.first_gate, phase.gates));
    cells.append(nb::make_tuple(cell.name, cell.gates, cell.slots, nb::tuple(phases), cell.has_c,
                                cell.has_recurrent_bias, cell.peepholes, cell.attends));
  }
  return cells;
}

}  // namespace

NB_MODULE(_extension, module) {
  CurrentSettings().backend = &DefaultBackend();
  CurrentSettings().threads = UsableCores();

  module.def("targets", [] {
    nb::dict targets;
    for (const auto& [name, handler] : Targets()) targets[name] = nb::capsule(handler);
    return targets;
  });
  module.def("activations", DescribeActivations);
  module.def("cells", DescribeCells);
  module.def("known_isas", [] { return IsaNames(false); });
  module.def("available_isas", [] { return IsaNames(true); });
  module.def("isa", [] { return CurrentSettings().backend.load()->set().name; });
  module.def("use_isa", UseIsa);
  module.def("threads", [] { return CurrentSettings().threads.load(); });
  module.def("limit_threads", [](int limit) { CurrentSettings().threads = std::clamp(limit, 1, UsableCores()); });
  module.def("plan_for", [](int threads) { CurrentSettings().planned_threads = std::max(threads, 0); });
  module.def("allow_huge_pages", AllowHugePages);
  module.def("built_with_jaxlib", [] { return JAX_XSMM_JAXLIB_VERSION; });
  module.def("last_call", [] {
    const Backend* backend = LastCall().backend;
    return nb::make_tuple(backend ? backend->set().name : "", LastCall().threads.load());
  });
  module.def("forget_calls", [] { LastCall().backend = nullptr, LastCall().threads = 0; });
}

}  // namespace jax_xsmm
