#include "telemetry/pace_meter.hpp"

#include <cmath>

namespace limber {

std::optional<Pace> PaceMeter::read(double fraction_done, Clock::time_point now) {
  const Mark mark{now, job_.record.step, job_.record.samples, fraction_done};
  const std::optional<Pace> pace = first_ ? std::optional(pace_at(mark)) : std::nullopt;
  if (!first_ || mark.fraction < previous_.fraction) first_ = mark;  // a new loop over epochs
  previous_ = mark;
  return pace;
}

Pace PaceMeter::pace_at(const Mark& now) const {
  Pace pace{.samples_per_second = static_cast<double>(now.samples - previous_.samples) /
                                  seconds_between(previous_.time, now.time),
            .fraction_done = now.fraction};

  // Whichever ends the job first, the epochs or the step limit.
  double times_elapsed = HUGE_VAL;
  if (now.fraction > first_->fraction) {
    times_elapsed = (1 - now.fraction) / (now.fraction - first_->fraction);
  }
  if (const auto limit = job_.settings.limit.steps) {
    const double by_steps =
        static_cast<double>(*limit - now.step) / static_cast<double>(now.step - first_->step);
    if (by_steps < times_elapsed) {
      times_elapsed = by_steps;
      pace.fraction_done = static_cast<double>(now.step) / static_cast<double>(*limit);
    }
  }
  if (std::isfinite(times_elapsed)) {
    pace.seconds_left = times_elapsed * seconds_between(first_->time, now.time);
  }
  return pace;
}

}  // namespace limber
