#pragma once

#include <atomic>
#include <functional>
#include <mutex>

#include "limber/runtime/internal/launch_status.hpp"
#include "telemetry/pace_meter.hpp"

namespace limber {

/// The process's LaunchStatus, which the training thread keeps and its lease's thread publishes.
class SharedStatus {
 public:
  void set_step(std::int64_t step) { step_.store(step, std::memory_order_relaxed); }
  void update(const std::function<void(LaunchStatus&)>& change);
  [[nodiscard]] std::string encode() const;

 private:
  static constexpr std::int64_t kNoStep = -1;

  std::atomic<std::int64_t> step_ = kNoStep;
  mutable std::mutex mutex_;
  LaunchStatus status_;
};

/// Keeps it up to date for one group, on every rank, since any may hold the next lease.
class StatusFeed {
 public:
  StatusFeed(const JobContext& job, SharedStatus& status);

  [[nodiscard]] bool due(Clock::time_point now) const { return now >= due_; }
  void end_step(double fraction_done, Clock::time_point now) {
    status_.set_step(job_.record.step);
    if (due(now)) measure(fraction_done, now);
  }

 private:
  void measure(double fraction_done, Clock::time_point now);

  const JobContext& job_;
  SharedStatus& status_;
  PaceMeter meter_;
  std::optional<Clock::time_point> first_step_ended_;
  Clock::time_point due_;
};

}  // namespace limber
