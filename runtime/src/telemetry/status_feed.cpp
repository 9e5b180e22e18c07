#include "telemetry/status_feed.hpp"

#include <algorithm>

namespace limber {
namespace {

// The rate is taken over this share of the time so far, so a young job has one too.
constexpr double kSpacingShare = 0.25;
constexpr Seconds kMaxSpacing{5};

}  // namespace

void SharedStatus::update(const std::function<void(LaunchStatus&)>& change) {
  const std::lock_guard lock(mutex_);
  change(status_);
}

std::string SharedStatus::encode() const {
  std::unique_lock lock(mutex_);
  LaunchStatus status = status_;
  lock.unlock();
  if (const std::int64_t step = step_; step != kNoStep) status.step = step;
  return encode_launch_status(status);
}

StatusFeed::StatusFeed(const JobContext& job, SharedStatus& status)
    : job_(job), status_(status), meter_(job) {
  status.set_step(job.record.step);
  status.update([&](LaunchStatus& shown) {
    shown.replicas = job.plane.size();
    shown.nodes = job.plane.num_nodes();
    shown.exit_code.reset();
  });
}

void StatusFeed::measure(double fraction_done, Clock::time_point now) {
  if (const std::optional<Pace> pace = meter_.read(fraction_done, now)) {
    status_.update([&](LaunchStatus& shown) {
      shown.samples_per_second = pace->samples_per_second;
      shown.seconds_left = pace->seconds_left;
    });
  }
  if (!first_step_ended_) first_step_ended_ = now;
  const Seconds spacing =
      std::min<Seconds>(kSpacingShare * (now - *first_step_ended_), kMaxSpacing);
  due_ = now + std::chrono::duration_cast<Clock::duration>(spacing);
}

}  // namespace limber
