#pragma once

#include <future>
#include <optional>

#include "batch/batch_policy.hpp"
#include "batch/step_costs.hpp"
#include "limber/base/internal/logger.hpp"
#include "limber/base/internal/time.hpp"
#include "limber/runtime/internal/job_record.hpp"

namespace limber {

/// Rank 0's part in adapting a loader's batch: it says when there is enough new evidence to think
/// again, and thinks on another thread. Time is an argument, so tests bring their own clock.
class BatchController {
 public:
  /// `launch` is std::launch::deferred to think on the caller's thread instead.
  BatchController(Allocation allocation, BatchLimits limits, JobRecord& record,
                  const LoaderRecord& loader, Logger log, std::launch launch = std::launch::async);

  /// Decides at once from the saved profile, after a restart.
  std::optional<Decision> decide_now(Split current);

  void set_limits(const BatchLimits& limits) { limits_ = limits; }

  /// After each optimizer step, with the seconds since the one before. Cheap.
  void observe(Split current, std::optional<double> seconds, Clock::time_point now);

  /// A decision that is ready, once. None follows until observe() has seen it in effect.
  std::optional<Decision> take_decision();
  [[nodiscard]] bool is_thinking() const { return thought_.valid(); }

 private:
  Situation situation(Split current);
  [[nodiscard]] ProfileKey key_of(Split split) const;
  [[nodiscard]] bool has_evidence() const;
  std::optional<Decision> think(const Situation& situation);

  Allocation allocation_;
  BatchLimits limits_;
  const JobRecord& record_;
  const LoaderRecord& loader_;
  Logger log_;
  std::launch launch_;

  StepCosts costs_;
  Split current_;
  bool change_pending_ = false;
  std::int64_t steps_at_current_ = 0;
  std::int64_t observations_at_change_ = 0;
  Clock::time_point changed_at_;
  Clock::time_point thought_at_;

  // Used by one thought at a time.
  std::optional<ThroughputModel> model_;
  ProfileTable fitted_on_;
  std::future<std::optional<Decision>> thought_;  // last, so that it ends before the rest goes
};

}  // namespace limber
