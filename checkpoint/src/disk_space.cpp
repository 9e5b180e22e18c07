#include "limber/checkpoint/internal/disk_space.hpp"

#include <algorithm>
#include <ranges>

#include "claim.hpp"
#include "gate.hpp"
#include "health.hpp"
#include "layout.hpp"
#include "limber/base/internal/files.hpp"
#include "limber/base/internal/system_error.hpp"

namespace limber {
namespace {

using checkpoint::kTrashPrefix;
using checkpoint::Path;

/// For the leases, the rendezvous and the first metrics.
constexpr std::size_t kLaunchBytes = std::size_t{64} << 10;

/// Renames first, so that nobody sees or publishes half a folder. False if it is not wholly gone.
bool remove_via(FileSystem& files, const Path& path, const Path& trash_folder) {
  const Path trash = trash_folder / checkpoint::unique_name(kTrashPrefix);
  try {
    checkpoint::close_gate_in(path);
    if (!files.rename(path, trash)) return false;
  } catch (const Error&) {
    return false;
  }
  files.discard(trash);
  return !files.exists(trash);
}

std::vector<Path> list_leftovers(FileSystem& files, const Path& job_directory) {
  std::vector<Path> leftovers;
  const Path checkpoints = checkpoint::checkpoints_folder(job_directory);
  for (const std::string& name : files.list(checkpoints)) {
    if (name.starts_with(kTrashPrefix)) leftovers.push_back(checkpoints / name);
  }
  for (const std::uint64_t generation : checkpoint::list_generations(files, job_directory)) {
    const Path folder = checkpoint::generation_folder(job_directory, generation);
    for (const std::string& name : files.list(checkpoint::gate_in(folder))) {
      leftovers.push_back(checkpoint::gate_in(folder) / name);
    }
    for (const std::string& name : files.list(folder)) {
      const bool killed_save = name.starts_with(checkpoint::kWorkspacePrefix) &&
                               checkpoint::claim_state(folder / name) != FileLock::State::kHeld;
      if (killed_save || name.starts_with(kTrashPrefix) || name == checkpoint::kRetiredFolder) {
        leftovers.push_back(folder / name);
      }
    }
  }
  return leftovers;
}

/// The checkpoints that may go: those found damaged, and then the others from the oldest on.
std::vector<Path> list_dispensable(FileSystem& files, const RoomRequest& request) {
  const auto ids = checkpoint::list_checkpoints(files, request.job_directory);
  if (ids.size() < 2) return {};
  std::vector<Path> damaged;
  std::vector<Path> others;
  std::int64_t last_finite_step = request.last_finite_step;
  bool kept_newest = false;
  bool kept_sound = false;
  for (const checkpoint::CheckpointId& id : ids) {
    CheckpointReport report{
        .path = checkpoint::checkpoints_folder(request.job_directory) / id.name(), .step = id.step};
    if (kept_newest && (kept_sound || id.step >= last_finite_step)) {
      report.health = checkpoint::outline_health(files, report.path);
      if (report.health == CheckpointHealth::kGood) others.push_back(report.path);
    } else if (const auto good = checkpoint::examine(files, report, [](auto&) { return false; })) {
      last_finite_step = std::max(last_finite_step, good->last_finite_step);
      kept_newest = true;
      kept_sound = id.step < last_finite_step;
    }
    if (report.health == CheckpointHealth::kDamaged) {
      damaged.push_back(report.path);
    } else if (!kept_newest) {
      return {};  // The job could not resume, so this is no time to delete anything.
    }
  }
  if (!kept_newest) return {};
  damaged.insert(damaged.end(), others.rbegin(), others.rend());
  return damaged;
}

}  // namespace

bool free_some_space(FileSystem& files, const RoomRequest& request, const Logger& logger) {
  const Path& job = request.job_directory;
  const bool leased = request.generation > 0;
  // A folder that exists already, since there may be no room for another. Only a lease has a gate.
  Path own = checkpoint::generation_folder(job, request.generation);
  if (files.exists(checkpoint::gate_in(own))) own = checkpoint::gate_in(own);
  if (leased) checkpoint::require_current(files, job, request.generation);
  const auto remove = [&](const Path& path) {
    return remove_via(files, path, leased ? own : path.parent_path());
  };
  if (std::ranges::count_if(list_leftovers(files, job), remove) > 0) return true;
  const std::vector<Path> dispensable = list_dispensable(files, request);
  const auto removed = std::ranges::find_if(dispensable, remove);
  if (removed == dispensable.end()) return false;
  logger.warn("the disk is full, so the checkpoint {} was deleted to make room", removed->string());
  return true;
}

void make_room_to_start(const Path& job_directory, const Logger& logger) {
  FileSystem& files = FileSystem::real();
  const auto is_full = [&] {
    const Path probe = job_directory / ".probe";
    try {
      replace_file(probe, std::string(kLaunchBytes, '\0'), {.durable = false});
    } catch (const Error& error) {
      return is_out_of_space(error);
    }
    files.discard(probe);
    return false;
  };
  try {
    while (is_full() && free_some_space(files, {job_directory}, logger)) {
    }
  } catch (const Error& error) {
    logger.warn("no room could be made on the full disk: {}", error.what());
  }
}

}  // namespace limber
