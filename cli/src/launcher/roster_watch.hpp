#pragma once

#include "limber/base/internal/time.hpp"
#include "limber/runtime/internal/elastic_roster.hpp"

namespace limber::cli {

/// Follows where the processes of one launch stand in a job that resizes without a restart. The
/// trainer's own settings may make it one, so only the job directory can tell.
class RosterWatch {
 public:
  RosterWatch(std::filesystem::path job_directory, std::string launch_id)
      : directory_(std::move(job_directory)), launch_id_(std::move(launch_id)) {}

  /// Until the job has shown itself to be elastic, it looks only now and then unless `urgent`.
  void refresh(bool urgent);

  /// Null until the launch has had a member, and once another kind of job has the directory.
  [[nodiscard]] const ElasticRoster* roster() const {
    return status_.roster ? &*status_.roster : nullptr;
  }
  [[nodiscard]] std::optional<int> ending() const { return status_.ending; }
  /// The rank in the job of the process that was given this LIMBER_RANK.
  [[nodiscard]] std::optional<int> place_of(int launch_rank) const;
  /// Whether some process, of any launch, leads the job.
  [[nodiscard]] bool led() const;

 private:
  std::filesystem::path directory_;
  std::string launch_id_;
  ElasticStatus status_;
  bool took_part_ = false;
  Clock::time_point next_look_;
};

}  // namespace limber::cli
