#pragma once

#include <string>

#include "common/job_context.hpp"
#include "limber/base/internal/logger.hpp"
#include "limber/base/internal/time.hpp"
#include "telemetry/pace_meter.hpp"

namespace limber {

/// Rank 0's rate and time left: one line that is redrawn on a terminal, or periodic log lines.
class ProgressLine {
 public:
  explicit ProgressLine(const JobContext& job);

  [[nodiscard]] bool due(Clock::time_point now) const { return now >= due_; }
  void end_step(const LoaderRecord& loader, double fraction_done, Clock::time_point now) {
    if (due(now)) show(loader, fraction_done, now);
  }
  void clear();

 private:
  void show(const LoaderRecord& loader, double fraction_done, Clock::time_point now);
  [[nodiscard]] std::string describe(const LoaderRecord& loader, const Pace& pace) const;

  const JobContext& job_;
  bool on_terminal_;
  bool drawn_ = false;
  Clock::time_point due_;
  PaceMeter meter_{job_};
};

/// On a terminal, a logger that erases the progress line before each message.
Logger over_progress_line(const Logger& log, LogLevel level);

}  // namespace limber
