#include "limber/base/internal/free_memory.hpp"

#include <sys/resource.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <limits>
#include <optional>
#include <string>

#include "limber/base/internal/cgroup.hpp"

namespace limber {
namespace {

using Path = std::filesystem::path;

constexpr std::uint64_t kUnlimited = std::numeric_limits<std::uint64_t>::max();

struct CgroupFiles {
  const char* limit;
  const char* usage;
  const char* prefix;  // of the lines in memory.stat that count the groups below too
};
constexpr CgroupFiles kVersion2{"memory.max", "memory.current", ""};
constexpr CgroupFiles kVersion1{"memory.limit_in_bytes", "memory.usage_in_bytes", "total_"};

// The number after the word `key`, or without one, at the file's start.
std::optional<std::uint64_t> number_in(const Path& path, const std::string& key = "") {
  std::ifstream file(path);
  for (std::string word; word != key && file >> word;) {
  }
  std::uint64_t number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

std::uint64_t left_of(std::uint64_t limit, std::uint64_t used) {
  return limit - std::min(limit, used);
}

std::uint64_t free_in(const Cgroup& group) {
  const CgroupFiles& files = group.version_2 ? kVersion2 : kVersion1;
  const auto limit = number_in(group.folder / files.limit);
  if (!limit) return kUnlimited;
  std::uint64_t cached = 0;
  for (const std::string list : {"active_file", "inactive_file"}) {
    cached += number_in(group.folder / "memory.stat", files.prefix + list).value_or(0);
  }
  return left_of(*limit, left_of(number_in(group.folder / files.usage).value_or(0), cached));
}

}  // namespace

std::uint64_t free_memory() {
  const auto machine_kib = number_in("/proc/meminfo", "MemAvailable:");
  std::uint64_t least = machine_kib ? *machine_kib << 10 : kUnlimited;

  for (const Cgroup& group : cgroups_of("memory")) least = std::min(least, free_in(group));

  rlimit address_space{};
  if (getrlimit(RLIMIT_AS, &address_space) == 0 && address_space.rlim_cur != RLIM_INFINITY) {
    const std::uint64_t used = number_in("/proc/self/status", "VmSize:").value_or(0) << 10;
    least = std::min(least, left_of(address_space.rlim_cur, used));
  }
  return least;
}

}  // namespace limber
