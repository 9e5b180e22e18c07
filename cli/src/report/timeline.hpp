#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "limber/metrics/internal/history.hpp"

namespace limber::cli {

/// A job's launches, end to end. Every total, sentence and time axis of the report comes from here,
/// and from steady clocks wherever the history has them.
struct Timeline {
  enum class Cause { kFirst, kRestart, kResize, kRerun };

  struct Launch {
    LaunchHistory history;
    Cause cause = Cause::kFirst;
    double start = 0;               ///< The seconds that earlier launches ran.
    std::optional<double> wait;     ///< Before a restart or a resize, if the clocks tell.
    std::int64_t lasting_step = 0;  ///< Later launches went back on the steps after this.
    Cause undone_by = Cause::kRestart;

    [[nodiscard]] std::int64_t last_step() const;
    [[nodiscard]] std::optional<int> exit_code() const;
    [[nodiscard]] PerActivity<double> spent() const;
  };

  std::vector<Launch> launches;
  double running_seconds = 0;
  double waiting_seconds = 0;
  std::int64_t undone_steps = 0;  ///< As far as they were recorded.

  [[nodiscard]] double total_seconds() const { return running_seconds + waiting_seconds; }
  [[nodiscard]] std::int64_t count(Cause cause) const;
};

Timeline make_timeline(std::vector<LaunchHistory> history, std::vector<std::string>& notes);

/// Since its launch began.
double seconds_into_launch(const Point& point);

/// One use of the job's time, as rank 0 saw it.
struct TimeShare {
  enum class Kind { kStep, kBetweenSteps, kRestart, kResize };

  std::string label;
  std::string advice;  ///< For when it is the largest.
  Kind kind = Kind::kStep;
  double seconds = 0;
  double percent = 0;  ///< Rounded to tenths, so that all make 100.
};

/// They add up to the timeline's total, and are the same uses in the same order for every job.
std::vector<TimeShare> account_for_time(const Timeline& timeline, bool more_replicas_pay);

}  // namespace limber::cli
