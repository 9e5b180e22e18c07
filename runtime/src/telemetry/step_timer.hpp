#pragma once

#include <optional>
#include <utility>

#include "common/job_context.hpp"
#include "telemetry/device_timer.hpp"

namespace limber {

/// Times micro-batches into the job's profile: by the GPU's clock while there are Gradients on it,
/// and otherwise by the host's.
class StepTimer {
 public:
  explicit StepTimer(const JobContext& job)
      : job_(job),
        profiler_(job.record.profile, job.plane.num_nodes(), job.plane.size()),
        shares_(job) {}

  /// Only the first call counts.
  void use_gpu(Gpu& gpu, DeviceTimer::StreamFinder find_stream) {
    if (!device_) device_.emplace(job_, gpu, std::move(find_stream), shares_);
  }

  /// Takes the host's times.
  [[nodiscard]] StepProfiler& profiler() { return profiler_; }
  /// Takes the GPU's.
  void mark(StepPoint point) {
    if (device_) device_->mark(point);
  }
  void commit(StepKind kind, std::int64_t local_bsz, Clock::time_point now) {
    if (!device_ || !device_->commit(kind, local_bsz)) profiler_.commit(kind, now);
  }
  /// In place of commit() for a balanced loader.
  void commit_share(StepKind kind, const ShareLabel& label, const MicroBatchTime& on_host) {
    if (!device_ || !device_->commit(kind, 0, label)) shares_.add(label, on_host);
  }
  std::vector<ReplicaTime> take_share_times() { return shares_.take(); }

  /// The seconds since the last call. Called at each pass's start and each step's end, it times a
  /// step together with what the trainer does between steps.
  double end_interval(Clock::time_point now) {
    return seconds_between(std::exchange(interval_began_, now), now);
  }

  /// Whether something that is not part of the step has run inside it.
  [[nodiscard]] bool disturbed() const { return disturbed_; }
  void set_disturbed(bool disturbed) { disturbed_ = disturbed; }

  [[nodiscard]] std::optional<DeviceTimer::Parts> latest_on_device() const {
    return device_ ? device_->latest() : std::nullopt;
  }

 private:
  const JobContext& job_;
  StepProfiler profiler_;
  ShareTimer shares_;
  std::optional<DeviceTimer> device_;
  Clock::time_point interval_began_;
  bool disturbed_ = false;
};

}  // namespace limber
