#pragma once

#include <cstdint>
#include <optional>

#include "common/job_context.hpp"
#include "limber/base/internal/time.hpp"

namespace limber {

struct Pace {
  double samples_per_second = 0;  ///< Since the reading before.
  double fraction_done = 0;
  std::optional<double> seconds_left;  ///< Unless no end is in sight.
};

/// The job's rate and time left, from readings at the ends of steps.
class PaceMeter {
 public:
  explicit PaceMeter(const JobContext& job) : job_(job) {}

  /// `fraction_done` is of the loop over epochs. The first reading gives nothing.
  std::optional<Pace> read(double fraction_done, Clock::time_point now);

 private:
  struct Mark {
    Clock::time_point time;
    std::int64_t step = 0;
    std::int64_t samples = 0;
    double fraction = 0;
  };

  [[nodiscard]] Pace pace_at(const Mark& now) const;

  const JobContext& job_;
  std::optional<Mark> first_;  // the time left goes by the pace since then
  Mark previous_;
};

}  // namespace limber
