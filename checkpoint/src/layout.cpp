#include "layout.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <charconv>
#include <optional>
#include <random>

#include "limber/checkpoint/internal/lease.hpp"
#include "read_retry.hpp"

namespace limber::checkpoint {
namespace {

/// Removes `prefix` and a number from the front of `text`.
template <class Integer>
bool consume(std::string_view& text, std::string_view prefix, Integer& number) {
  if (!text.starts_with(prefix)) return false;
  const auto [end, error] =
      std::from_chars(text.data() + prefix.size(), text.data() + text.size(), number);
  text.remove_prefix(end - text.data());
  return error == std::errc();
}

std::optional<CheckpointId> parse_checkpoint_name(const std::string& name) {
  CheckpointId id;
  std::string_view rest = name;
  if (consume(rest, "gen-", id.generation) && consume(rest, "-step-", id.step) &&
      consume(rest, "-", id.serial) && id.name() == name) {
    return id;
  }
  return std::nullopt;
}

}  // namespace

std::string CheckpointId::name() const {
  return fmt::format("gen-{:06}-step-{:010}-{:03}", generation, step, serial);
}

Path checkpoints_folder(const Path& job_directory) {
  return job_directory / "checkpoints";
}

Path lease_folder(const Path& job_directory) {
  return job_directory / "lease";
}

Path generation_folder(const Path& job_directory, std::uint64_t generation) {
  return lease_folder(job_directory) / std::to_string(generation);
}

Path rescue_folder(const Path& job_directory, std::uint64_t generation) {
  return generation_folder(job_directory, generation) / "rescue";
}

Path rescued_step_file(const Path& job_directory, std::uint64_t generation) {
  return rescue_folder(job_directory, generation) / "step";
}

std::vector<CheckpointId> list_checkpoints(FileSystem& files, const Path& job_directory) {
  return list_checkpoints_in(files, checkpoints_folder(job_directory));
}

std::vector<CheckpointId> list_checkpoints_in(FileSystem& files, const Path& folder) {
  std::vector<CheckpointId> ids;
  for (const std::string& name : retry_read([&] { return files.list(folder); })) {
    if (const auto id = parse_checkpoint_name(name)) ids.push_back(*id);
  }
  std::sort(ids.begin(), ids.end(), std::greater());
  return ids;
}

std::vector<std::uint64_t> list_generations(FileSystem& files, const Path& job_directory) {
  std::vector<std::uint64_t> generations;
  const Path folder = lease_folder(job_directory);
  for (const std::string& name : retry_read([&] { return files.list(folder); })) {
    std::uint64_t generation = 0;
    std::string_view rest = name;
    if (consume(rest, "", generation) && std::to_string(generation) == name) {
      generations.push_back(generation);
    }
  }
  return generations;
}

std::uint64_t latest_generation(FileSystem& files, const Path& job_directory) {
  const auto ids = list_checkpoints(files, job_directory);
  std::uint64_t latest = ids.empty() ? 0 : ids.front().generation;
  for (const std::uint64_t leased : list_generations(files, job_directory)) {
    latest = std::max(latest, leased);
  }
  return latest;
}

void require_current(FileSystem& files, const Path& job_directory, std::uint64_t generation) {
  const std::uint64_t latest = latest_generation(files, job_directory);
  if (latest > generation) {
    throw LeaseLost(
        fmt::format("a later launch (generation {}) has taken {} over from this one "
                    "(generation {})",
                    latest, job_directory.string(), generation));
  }
}

void create_generation_folder(FileSystem& files, const Path& job_directory,
                              std::uint64_t generation) {
  require_current(files, job_directory, generation);
  if (!retry_read([&] { return files.exists(job_directory); }))
    files.create_directories(job_directory);
  files.create_directory(lease_folder(job_directory));
  files.create_directory(generation_folder(job_directory, generation));
}

std::string unique_name(std::string_view prefix) {
  std::random_device random;
  return fmt::format("{}-{:08x}{:08x}", prefix, random(), random());
}

}  // namespace limber::checkpoint
