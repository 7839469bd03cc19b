#include "base/cores.h"

#include <algorithm>
#include <fstream>
#include <thread>

#include "base/types.h"

#ifdef __linux__
#include <sched.h>
#endif

namespace jax_xsmm {
namespace {

int AllowedCores() {
#ifdef __linux__
  if (cpu_set_t allowed; sched_getaffinity(0, sizeof allowed, &allowed) == 0) return CPU_COUNT(&allowed);
#endif
  return std::max(1u, std::thread::hardware_concurrency());
}

// A group without a limit has no such files, or a quota of "max" or -1.
int WithinQuotaOfGroup(int cores, const std::string& folder) {
  Index quota = 0, period = 0;
  if (!(std::ifstream(folder + "/cpu.max") >> quota >> period)) {
    std::ifstream(folder + "/cpu.cfs_quota_us") >> quota;
    std::ifstream(folder + "/cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? std::min<Index>(cores, CeilDiv(quota, period)) : cores;
}

}  // namespace

int WithinQuota(int cores, const std::string& root) {
  // Each line is "number:controllers:/group". cgroup v2 has one, which names no controller.
  std::ifstream lines(root + "/proc/self/cgroup");
  std::string number, controllers, group;
  while (std::getline(lines, number, ':') && std::getline(lines, controllers, ':') && std::getline(lines, group)) {
    const bool unified = controllers.empty();
    if (!unified && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    // Any ancestor may hold the limit. In a container the mount starts at its own group, so only "" may exist.
    const std::string mount = root + (unified ? "/sys/fs/cgroup" : "/sys/fs/cgroup/cpu");
    group += '/';
    for (size_t end = group.find('/'); end != std::string::npos; end = group.find('/', end + 1)) {
      cores = WithinQuotaOfGroup(cores, mount + group.substr(0, end));
    }
  }
  return cores;
}

int UsableCores() {
  static const int cores = WithinQuota(AllowedCores(), "");
  return cores;
}

}  // namespace jax_xsmm
