#pragma once

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>

#include "limber/base/internal/cgroup.hpp"

namespace limber::test {

/// A limited control group below the test's own, with an unlimited one inside it for the members.
class ControlGroup {
 public:
  /// The kernel kills the members if they need more.
  static ControlGroup with_memory(std::size_t bytes) {
    return {"memory", "memory.limit_in_bytes", "memory.max", bytes};
  }
  static ControlGroup with_cores(double cores) {
    constexpr double kPeriodMicroseconds = 100'000;
    return {"cpu", "cpu.cfs_quota_us", "cpu.max",
            static_cast<std::size_t>(cores * kPeriodMicroseconds)};
  }

  ControlGroup(const ControlGroup&) = delete;
  ControlGroup& operator=(const ControlGroup&) = delete;
  ~ControlGroup() { remove(folder_); }

  [[nodiscard]] bool works() const { return works_; }
  /// A process enters by writing 0 to it.
  [[nodiscard]] std::filesystem::path door() const { return folder_ / "inner/cgroup.procs"; }
  void enter() const { EXPECT_TRUE(std::ofstream(door()) << 0 << std::flush); }

 private:
  ControlGroup(std::string_view controller, const char* version_1, const char* version_2,
               std::size_t limit) {
    std::optional<Cgroup> own;
    for (const Cgroup& group : cgroups_of(controller)) {
      if (!own || own->version_2 || !group.version_2) own = group;
    }
    if (!own) return;
    folder_ = own->folder / fmt::format("limber-test-{}", ::getpid());
    const std::filesystem::path file = folder_ / (own->version_2 ? version_2 : version_1);
    std::error_code refused;
    works_ = create_directories(folder_ / "inner", refused) && exists(file) &&
             (std::ofstream(file) << limit << std::flush);
  }

  // Members may have made groups of their own.
  static void remove(const std::filesystem::path& group) {
    std::error_code missing;
    for (const auto& entry : std::filesystem::directory_iterator(group, missing)) {
      if (entry.is_directory()) remove(entry);
    }
    ::rmdir(group.c_str());
  }

  std::filesystem::path folder_;
  bool works_ = false;
};

}  // namespace limber::test
