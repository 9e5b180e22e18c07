#include "telemetry/share_timer.hpp"

#include <algorithm>

#include "limber/base/internal/time.hpp"

namespace limber {
namespace {

// A fast loop takes thousands of steps between two votes, and a few tell as much.
constexpr std::size_t kStepsPerVote = 4;

}  // namespace

void add_to_profile(StepProfiler& profiler, StepKind kind, std::int64_t local_bsz,
                    const MicroBatchTime& time) {
  const Clock::time_point start;
  profiler.start(local_bsz, start);
  profiler.add_data_wait(time.data);
  profiler.add_sync_time(time.sync);
  profiler.add_update_time(time.update);
  profiler.commit(kind, start + std::chrono::round<Clock::duration>(Seconds(time.whole)));
}

ShareTimer::ShareTimer(const JobContext& job)
    : rank_(job.plane.rank()),
      replicas_(job.plane.size()),
      profiler_(job.record.profile, job.plane.num_nodes(), replicas_) {}

void ShareTimer::add(const ShareLabel& label, const MicroBatchTime& time) {
  if (label.number == 0) sum_ = {};
  if (sum_.micro_batches != label.number) return;
  ++sum_.micro_batches;
  sum_.compute += std::max(0.0, time.whole - time.sync - time.update);
  sum_.data += time.data;
  sum_.waits += label.compute_waits;
  sum_.prefetch += label.prefetch.value_or(0);
  if (sum_.micro_batches < label.share.micro_batches) return;

  if (label.profiled) profile_as_even(*label.profiled, time);
  const double update = std::max(0.0, time.update - label.update_waits);
  double compute = std::max(0.0, sum_.compute - sum_.waits);
  // Prefetchers deliver in bursts, and hide behind any wait, so their own pace is what counts.
  if (label.prefetch) compute = std::max({0.0, compute - sum_.data, sum_.prefetch - update});
  if (latest_.size() == kStepsPerVote) latest_.erase(latest_.begin());
  latest_.push_back({label.loader_id, label.step, label.share, rank_, static_cast<float>(compute),
                     static_cast<float>(time.sync), static_cast<float>(update)});
}

// The throughput model knows only equal replicas, so it is shown ones that would take as long.
void ShareTimer::profile_as_even(Split split, const MicroBatchTime& last) {
  const auto parts = static_cast<double>(split.micro_batches);
  const MicroBatchTime each{.whole = sum_.compute / parts, .data = sum_.data / parts};
  const std::int64_t local_bsz = split.local_bsz(replicas_);
  for (std::int64_t part = 1; part < split.micro_batches; ++part) {
    add_to_profile(profiler_, StepKind::kAccumulation, local_bsz, each);
  }
  add_to_profile(profiler_, StepKind::kOptimizer, local_bsz,
                 {each.whole + last.sync + last.update, each.data, last.sync, last.update});
}

}  // namespace limber
