#pragma once

#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

namespace limber {

struct Cgroup {
  std::filesystem::path folder;
  bool version_2 = false;
};

/// The control groups whose `controller`, such as "cpu", limits this process: its own and all that
/// it can see above that, in either version. `process` is its folder in /proc.
std::vector<Cgroup> cgroups_of(std::string_view controller,
                               const std::filesystem::path& process = "/proc/self");

/// The cores' worth of time that those groups allow, if any sets a quota.
std::optional<double> cpu_quota(const std::filesystem::path& process = "/proc/self");

/// The whole cores that this process may keep busy, by its affinity and its quota. At least 1.
int usable_cores();

}  // namespace limber
