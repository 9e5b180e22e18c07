#pragma once

#include <chrono>
#include <functional>
#include <optional>

#include "limber/base/internal/file_system.hpp"
#include "limber/checkpoint/internal/snapshot.hpp"

namespace limber {

/// Damage is what was read and found wrong. An unreadable checkpoint may well be good.
enum class CheckpointHealth { kGood, kDamaged, kNewerFormat, kUnreadable };

struct CheckpointReport {
  std::filesystem::path path;
  std::uint64_t generation = 0;
  std::int64_t step = 0;
  CheckpointHealth health = CheckpointHealth::kGood;
  std::string problem;              ///< Empty if it is good.
  std::uint64_t bytes = 0;          ///< Of all states, if it is good.
  std::vector<std::string> states;  ///< Their names, if it is good.
};

struct SurveyOptions {
  bool verify_all = false;  ///< Go on past the checkpoint that a job would resume from.
  std::optional<std::string> only_state;  ///< Verify the others without keeping them in memory.
};

struct CheckpointSurvey {
  std::vector<CheckpointReport> checkpoints;  ///< Newest first.
  std::optional<Snapshot> newest;             ///< What a job would resume from.
  std::string refusal;  ///< Why a job must not start, if there are checkpoints but no `newest`.
};

/// Verifies a job directory's checkpoints, changing nothing. A job may be saving and pruning.
CheckpointSurvey survey_checkpoints(const std::filesystem::path& job_directory,
                                    const SurveyOptions& options = {},
                                    FileSystem& files = FileSystem::real());

/// The same up to the newest good one, keeping the `wanted` states. `path` may also be a single
/// checkpoint, under any name.
CheckpointSurvey survey_job_or_checkpoint(const std::filesystem::path& path,
                                          const std::function<bool(const std::string&)>& wanted);

/// The step of the newest checkpoint, good or not, which costs one look at the directory.
std::optional<std::int64_t> newest_checkpoint_step(const std::filesystem::path& job_directory);

struct CheckpointStamp {
  std::uint64_t generation = 0;
  std::int64_t step = 0;
  std::chrono::system_clock::time_point time;  ///< By the file system's clock.
};

/// The same, with the time at which it was written.
std::optional<CheckpointStamp> newest_checkpoint_stamp(const std::filesystem::path& job_directory);

}  // namespace limber
