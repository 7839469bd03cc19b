#include "base/cores.h"

#include <unistd.h>

#include <filesystem>
#include <fstream>
#include <map>

#include "harness.h"

namespace jax_xsmm {
namespace {

using Files = std::map<std::string, std::string>;

// On a machine of 64 cores that has these files under /sys/fs/cgroup.
void ExpectCores(int expected, const std::string& own_groups, const Files& files) {
  const auto root = std::filesystem::temp_directory_path() / ("cores_test_" + std::to_string(getpid()));
  const auto write = [](const std::filesystem::path& path, const std::string& text) {
    std::filesystem::create_directories(path.parent_path());
    std::ofstream(path) << text << '\n';
  };
  write(root / "proc/self/cgroup", own_groups);
  for (const auto& [path, text] : files) write(root / "sys/fs/cgroup" / path, text);
  const int cores = WithinQuota(64, root);
  std::filesystem::remove_all(root);
  if (cores != expected) Fail(std::to_string(cores) + " cores, not " + std::to_string(expected) + ", in " + own_groups);
}

Files QuotaV1(const std::string& group, const std::string& quota) {
  return {{"cpu" + group + "/cpu.cfs_quota_us", quota}, {"cpu" + group + "/cpu.cfs_period_us", "100000"}};
}

}  // namespace

void TestCores(const Scope&) {
  ExpectCores(64, "", {});
  ExpectCores(64, "0::/", {{"cpu.max", "max 100000"}});
  ExpectCores(64, "0::/", {{"cpu.max", "9900000 100000"}});
  ExpectCores(3, "0::/", {{"cpu.max", "250000 100000"}});
  ExpectCores(1, "0::/", {{"cpu.max", "1000 100000"}});
  ExpectCores(4, "0::/job/step", {{"job/cpu.max", "200000 50000"}, {"job/step/cpu.max", "max 100000"}});
  ExpectCores(2, "0::/job/a:b", {{"job/cpu.max", "400000 100000"}, {"job/a:b/cpu.max", "200000 100000"}});
  ExpectCores(64, "0::/job", {{"other/cpu.max", "100000 100000"}});

  ExpectCores(64, "1:cpu:/\n0::/", QuotaV1("", "-1"));
  ExpectCores(2, "4:cpu,cpuacct:/docker/abc\n0::/", QuotaV1("", "200000"));
  ExpectCores(2, "5:memory:/\n4:cpuacct,cpu:/job/step", QuotaV1("/job/step", "200000"));
  ExpectCores(2, "4:cpu:/job/step", QuotaV1("/job", "200000"));
  ExpectCores(64, "4:cpuset:/job\n3:cpu:/", QuotaV1("/job", "200000"));
}

}  // namespace jax_xsmm
