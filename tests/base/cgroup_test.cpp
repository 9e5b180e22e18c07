#include "limber/base/internal/cgroup.hpp"

#include <fmt/format.h>
#include <gmock/gmock.h>

#include "support/scratch.hpp"

namespace limber::test {
namespace {

// Stands in for /proc/self and the mounts that it names.
class CpuQuota : public testing::Test {
 protected:
  void put(const std::string& name, std::string_view text) {
    create_directories((scratch / name).parent_path());
    write_file(scratch / name, text);
  }

  std::optional<double> quota(std::string_view groups, std::string_view root,
                              std::string_view kind) {
    put("proc/cgroup", groups);
    put("proc/mountinfo", fmt::format("20 1 8:1 / / rw - ext4 /dev/sda1 rw\n"
                                      "31 20 0:28 / {0}/other rw - cgroup cgroup rw,cpuset\n"
                                      "32 20 0:29 {1} {0}/cpu rw shared:9 - {2}\n",
                                      scratch.path().string(), root, kind));
    return cpu_quota(scratch / "proc");
  }

  Scratch scratch;
};

TEST_F(CpuQuota, IsTheSmallestOfNestedGroupsInVersion2) {
  put("cpu/pod/task/cpu.max", "max 100000\n");
  put("cpu/pod/cpu.max", "150000 100000\n");
  put("cpu/cpu.max", "400000 50000\n");
  put("cpu/unlimited/cpu.max", "max 100000\n");
  EXPECT_EQ(quota("0::/pod/task\n", "/", "cgroup2 cgroup2 rw"), 1.5);
  EXPECT_EQ(quota("0::/\n", "/", "cgroup2 cgroup2 rw"), 8);
  remove(scratch / "cpu/cpu.max");
  EXPECT_EQ(quota("0::/unlimited\n", "/", "cgroup2 cgroup2 rw"), std::nullopt);
}

TEST_F(CpuQuota, IsFoundInVersion1WhereAContainersMountBeginsAtItsOwnGroup) {
  for (const auto& [folder, micros] :
       {std::pair("cpu", "300000"), {"cpu/a:b", "50000"}, {"cpu/free", "-1"}, {"other", "1"}}) {
    put(fmt::format("{}/cpu.cfs_quota_us", folder), micros);
    put(fmt::format("{}/cpu.cfs_period_us", folder), "100000");
  }
  const auto in = [this](std::string_view group) {
    return quota(fmt::format("4:cpuset:/\n3:cpu,cpuacct:{}\n0::/\n", group), "/docker/1f",
                 "cgroup cgroup rw,cpu,cpuacct");
  };
  EXPECT_EQ(in("/docker/1f/a:b"), 0.5);
  EXPECT_EQ(in("/docker/1f/free"), 3);
  EXPECT_EQ(in("/docker/1f"), 3);
}

}  // namespace
}  // namespace limber::test
