// How many cores the operating system lets this process use.
#pragma once

#include <string>

namespace jax_xsmm {

// The cores that this process may keep busy, given its affinity and its CPU quota.
int UsableCores();

// Cores' worth of time that the control groups above this process allow, rounded up, or `cores` if that is less.
// /proc and /sys are looked for under `root`.
int WithinQuota(int cores, const std::string& root);

}  // namespace jax_xsmm
