#pragma once

#include <filesystem>
#include <functional>
#include <string>

#include "common/job_context.hpp"
#include "limber/metrics/internal/output_queue.hpp"
#include "limber/metrics/internal/step_schedule.hpp"

namespace limber {

/// What traces and memory snapshots share: a schedule whose single window runs once in the job's
/// life, and a folder with a subfolder per step and a file per rank.
class ScheduledOutput {
 public:
  struct Kind {
    std::string section;  ///< Of the settings.
    std::string noun;
    std::string extension;
  };
  struct File {
    std::int64_t first_step = 0;
    std::int64_t last_step = 0;
    std::string folder_suffix;
    std::size_t bytes = 0;                ///< That `encode` holds.
    std::function<std::string()> encode;  ///< Runs on another thread.
  };

  template <class Section>
  static StepSchedule schedule_in(const Section& section) {
    return {section.every, section.active, section.start_step.value_or(0),
            section.end_step.value_or(0)};
  }

  /// Logs what will be written where. Unless this rank is `chosen`, its schedule is empty.
  ScheduledOutput(const JobContext& job, Kind kind, StepSchedule schedule,
                  const std::string& folder, bool chosen);

  [[nodiscard]] const StepSchedule& schedule() const { return schedule_; }
  void write(File file);
  /// When the job has finished: warns if it never came to a scheduled step.
  void warn_if_never_reached() const;

 private:
  const JobContext& job_;
  Kind kind_;
  StepSchedule schedule_;
  std::filesystem::path folder_;
  std::filesystem::path done_marker_;
  OutputQueue queue_;
};

}  // namespace limber
