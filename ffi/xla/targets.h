// The handlers as XLA calls them, and the settings that they run under.
#pragma once

#include <atomic>
#include <utility>
#include <vector>

#include "kernels/backend.h"

namespace jax_xsmm {

struct Settings {
  std::atomic<const Backend*> backend{nullptr};
  std::atomic<int> threads{0};  // At most, for one call.
  // For tests and benchmarks: if not 0, work is divided for this many threads, and the caller does it all.
  std::atomic<int> planned_threads{0};
};

Settings& CurrentSettings();
// What the latest call had, so that tests can tell that a setting took effect.
Settings& LastCall();

// Each target's name, without the prefix, and its XLA_FFI_Handler.
std::vector<std::pair<const char*, void*>> Targets();

}  // namespace jax_xsmm
