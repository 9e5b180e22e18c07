#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "limber/checkpoint/internal/lease_watch.hpp"
#include "limber/checkpoint/internal/survey.hpp"
#include "limber/runtime/internal/launch_status.hpp"

namespace limber::cli {

/// Where `limber run` keeps its own lease, and takes requests to resize.
std::filesystem::path launcher_folder(const std::filesystem::path& job_directory);

struct JobStatus {
  enum class State { kRunning, kStopped, kFinished, kFailed };

  State state = State::kFailed;
  std::string detail;  ///< What is unusual about it, if anything.
  std::int64_t step = 0;
  std::optional<int> replicas;
  std::optional<int> nodes;
  std::optional<double> samples_per_second;
  std::optional<double> seconds_left;
  std::optional<int> exit_code;
  std::optional<CheckpointStamp> last_save;
  LeaseView lease;  ///< Rank 0's.
};

const char* name_of(JobStatus::State state);
JobStatus::State state_after(int exit_code);
/// Such as "failed (killed)".
std::string state_text(const JobStatus& status);

/// Whether its holder exists, and has not been silent for longer than it said that it might.
bool is_alive(const LeaseView& lease);

/// Follows the job in a directory. It opens no checkpoint, and changes nothing.
class JobWatch {
 public:
  explicit JobWatch(const std::filesystem::path& job_directory)
      : directory_(job_directory), job_(job_directory), launcher_(launcher_folder(job_directory)) {}

  /// Nothing if no job has run there.
  std::optional<JobStatus> look();

  LeaseWatch& job() { return job_; }
  LeaseWatch& launcher() { return launcher_; }

 private:
  std::filesystem::path directory_;
  LeaseWatch job_;
  LeaseWatch launcher_;
};

}  // namespace limber::cli
