// The handlers as XLA calls them, and the settings that they run under.
#pragma once

#include <atomic>
#include <utility>
#include <vector>

#include "base/cpu.h"

namespace jax_xsmm {

struct Settings {
  std::atomic<Isa> isa{Isa::kPortable};
  std::atomic<int> threads{1};  // At most, for one call.
};

Settings& CurrentSettings();

// Each target's name, without the prefix, and its XLA_FFI_Handler.
std::vector<std::pair<const char*, void*>> Targets();

}  // namespace jax_xsmm
