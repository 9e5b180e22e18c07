#include "limber/base/internal/cgroup.hpp"

#include <sched.h>

#include <algorithm>
#include <fstream>
#include <sstream>
#include <string>
#include <thread>

namespace limber {
namespace {

using Path = std::filesystem::path;

bool lists(const std::string& commas, std::string_view word) {
  return (',' + commas + ',').find(',' + std::string(word) + ',') != std::string::npos;
}

// Each line is "id:controllers:path", and version 2 names no controllers.
std::optional<Path> own_group(const Path& process, std::string_view controller) {
  std::ifstream file(process / "cgroup");
  for (std::string id, controllers, path;
       std::getline(std::getline(std::getline(file, id, ':'), controllers, ':'), path);) {
    if (lists(controllers, controller)) return path;
  }
  return std::nullopt;
}

}  // namespace

std::vector<Cgroup> cgroups_of(std::string_view controller, const Path& process) {
  std::vector<Cgroup> groups;
  std::ifstream mounts(process / "mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    std::string unused, root, mount_point, type, options;
    std::istringstream(line) >> unused >> unused >> unused >> root >> mount_point;
    std::istringstream(line.substr(line.find(" - ") + 3)) >> type >> unused >> options;
    const bool version_2 = type == "cgroup2";
    if (!version_2 && (type != "cgroup" || !lists(options, controller))) continue;
    const std::optional<Path> own = own_group(process, version_2 ? "" : controller);
    if (!own) continue;

    // A container's mount begins at the container's group.
    Path folder = mount_point;
    groups.push_back({folder, version_2});
    for (const Path& name : own->lexically_relative(root)) {
      if (name == "." || name == "..") break;
      groups.push_back({folder /= name, version_2});
    }
  }
  return groups;
}

std::optional<double> cpu_quota(const Path& process) {
  std::optional<double> least;
  for (const auto& [folder, version_2] : cgroups_of("cpu", process)) {
    double quota = 0;  // none is "max" or -1
    double period = 0;
    if (version_2) {
      std::ifstream(folder / "cpu.max") >> quota >> period;
    } else {
      std::ifstream(folder / "cpu.cfs_quota_us") >> quota;
      std::ifstream(folder / "cpu.cfs_period_us") >> period;
    }
    if (quota > 0 && period > 0) least = std::min(quota / period, least.value_or(quota / period));
  }
  return least;
}

int usable_cores() {
  cpu_set_t allowed;
  const double cores = ::sched_getaffinity(0, sizeof(allowed), &allowed) == 0
                           ? CPU_COUNT(&allowed)
                           : std::thread::hardware_concurrency();
  return std::max(1, static_cast<int>(std::min(cores, cpu_quota().value_or(cores))));
}

}  // namespace limber
