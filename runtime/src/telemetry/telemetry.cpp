#include "telemetry/telemetry.hpp"

#include <algorithm>

#include "limber/metrics/internal/wording.hpp"
#include "telemetry/metrics_feed.hpp"
#include "telemetry/progress_line.hpp"
#include "telemetry/straggler_watch.hpp"
#include "telemetry/trace_windows.hpp"

namespace limber {

struct Telemetry::Impl {
  Impl(const JobContext& context, const StepTimer& step_timer, Clock::time_point launch_time)
      : job(context),
        timer(step_timer),
        launched(launch_time),
        since(launch_time),
        stragglers(job.plane) {}

  // Returns what the thread was doing until now.
  Activity switch_to(Activity next, Clock::time_point now) {
    Clock::duration elapsed = now - std::exchange(since, now);
    if (activity == Activity::kSync) elapsed -= credit_device_work(elapsed);
    spent.of(activity) += elapsed;
    return std::exchange(activity, next);
  }

  // In a reduction the host also waits for all that it has queued on a GPU since the last one.
  // Counts that part of `waited` as what it is, going by a recent step, and returns it.
  Clock::duration credit_device_work(Clock::duration waited) {
    const auto device = timer.latest_on_device();
    if (!device || waited <= device->sync) return {};
    const auto work = waited - std::chrono::duration_cast<Clock::duration>(device->sync);
    const auto update = std::min(work, std::chrono::duration_cast<Clock::duration>(device->update));
    spent.of(Activity::kUpdate) += update;
    spent.of(Activity::kCompute) += work - update;
    return work;
  }

  void compare_ranks(Clock::time_point now, bool balanced) {
    const Clock::duration working = spent.in_steps() - spent.of(Activity::kSync);
    for (const Straggler& slow : stragglers.end_round(job.record.step, working, now)) {
      job.log.warn(
          "rank {} is a straggler, slower than its peers: its own work takes {} a step, against "
          "{}{}",
          slow.rank, duration_text(slow.seconds), duration_text(slow.peers_seconds),
          balanced ? ", which balance_replicas has not made up for"
                   : "; LoaderOptions::balance_replicas would give it fewer samples");
      feed->note_straggler(slow.rank);
    }
  }

  const JobContext& job;
  const StepTimer& timer;
  Clock::time_point launched;
  Activity activity = Activity::kStartUp;
  Clock::time_point since;
  TimeSpent spent{};

  Tracer tracer;
  StragglerWatch stragglers;
  // From start() on.
  std::optional<TraceWindows> windows;
  std::optional<MemorySnapshots> memory;
  std::optional<ProgressLine> progress;
  std::optional<StatusFeed> status;
  std::optional<MetricsFeed> feed;  // rank 0's
};

Telemetry::Interlude::Interlude(Telemetry& telemetry, Activity activity, std::string_view name)
    : telemetry_(telemetry),
      activity_(activity),
      interrupted_(telemetry.impl_->switch_to(activity, Clock::now())),
      scope_(telemetry.tracer(), name) {}

Telemetry::Interlude::~Interlude() {
  Impl& self = *telemetry_.impl_;
  if (self.activity == activity_) self.switch_to(interrupted_, Clock::now());
}

Telemetry::Telemetry(const JobContext& job, const StepTimer& timer, Clock::time_point launched)
    : impl_(std::make_unique<Impl>(job, timer, launched)) {}

Telemetry::~Telemetry() = default;

void Telemetry::start(OwnBuffers buffers, SharedStatus& status) {
  Impl& self = *impl_;
  self.windows.emplace(self.job, self.tracer);
  self.memory.emplace(self.job, std::move(buffers));
  self.progress.emplace(self.job);
  self.status.emplace(self.job, status);
  self.switch_to(Activity::kStartUp, Clock::now());
  if (self.job.plane.rank() == 0) self.feed.emplace(self.job, self.spent, self.launched);
}

void Telemetry::finish(int exit_code) {
  Impl& self = *impl_;
  self.progress->clear();
  self.windows->finish(exit_code);
  self.memory->finish(exit_code);
  self.switch_to(Activity::kOther, Clock::now());
  if (self.feed) self.feed->finish(exit_code, self.since);
}

void Telemetry::note_failure(const std::exception& error) {
  impl_->memory->note_failure(error);
}

void Telemetry::begin_step(Clock::time_point now, bool balanced) {
  Impl& self = *impl_;
  const std::int64_t steps_done = self.job.record.step;
  self.switch_to(Activity::kData, now);
  if (self.stragglers.due(steps_done)) self.compare_ranks(now, balanced);
  if (self.windows->enabled()) self.windows->begin_step(steps_done + 1, now);
}

void Telemetry::enter(Activity part, Clock::time_point now) {
  Impl& self = *impl_;
  self.switch_to(part, now);
  if (self.windows->enabled()) self.windows->enter(part, now);
}

bool Telemetry::shows_progress(Clock::time_point now) const {
  return impl_->progress->due(now) || impl_->status->due(now);
}

void Telemetry::end_step(const LoaderRecord& loader, double fraction_done, Clock::time_point now) {
  Impl& self = *impl_;
  self.switch_to(Activity::kOther, now);
  if (self.windows->enabled()) self.windows->end_step(now);
  self.memory->end_step(self.job.record.step);
  if (self.feed) self.feed->end_step(loader, now);
  self.progress->end_step(loader, fraction_done, now);
  self.status->end_step(fraction_done, now);
}

void Telemetry::abandon_step(bool by_failure) {
  Impl& self = *impl_;
  self.switch_to(Activity::kOther, Clock::now());
  self.windows->abandon_step();
  if (by_failure) self.memory->note_unwinding();
}

detail::TraceSwitch& Telemetry::tracer() {
  return impl_->tracer;
}

void Telemetry::add_scalar(std::string_view name, double value, std::int64_t step) {
  if (impl_->feed) impl_->feed->add_scalar(name, value, step);
}

void Telemetry::add_batch_means(const BatchSums& sums) {
  if (impl_->feed) impl_->feed->add_batch_means(sums);
}

std::shared_ptr<void> Telemetry::watch_memory(const std::string& name,
                                              std::function<std::uint64_t()> bytes) {
  return impl_->memory->watch(name, std::move(bytes));
}

void Telemetry::clear_progress() {
  impl_->progress->clear();
}

}  // namespace limber
