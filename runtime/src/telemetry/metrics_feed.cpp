#include "telemetry/metrics_feed.hpp"

#include <algorithm>

#include "common/step_layout.hpp"
#include "limber/base/internal/boot_id.hpp"
#include "limber/base/internal/files.hpp"
#include "limber/metrics/internal/tensorboard.hpp"

namespace limber {
namespace {

// Points are spaced by a share of the time spent in steps so far, so a short run has a curve too.
constexpr double kSpacingShare = 0.05;
constexpr double kMinSpacingSeconds = 0.01;
// Between copies of the job's record, which can be large.
constexpr double kMinRecordSpacingSeconds = 1;

Clock::time_point after(Clock::time_point time, double seconds) {
  return time + std::chrono::duration_cast<Clock::duration>(Seconds(seconds));
}

double seconds_since_1970(Clock::time_point time) {
  return Seconds(std::chrono::system_clock::now().time_since_epoch()).count() - seconds_since(time);
}

}  // namespace

struct MetricsFeed::Files {
  RecordFile history;
  std::optional<EventFile> events;
};

MetricsFeed::MetricsFeed(const JobContext& job, const TimeSpent& spent, Clock::time_point launched)
    : job_(job),
      spent_(spent),
      launched_(launched),
      launch_time_(seconds_since_1970(launched)),
      queue_(job.log),
      last_point_(mark()),
      record_due_(after(launched, kMinRecordSpacingSeconds)),
      progress_(job.record.progress) {
  if (job.directory.empty()) return;
  const std::int64_t step = job.record.step;
  files_ = std::make_shared<Files>(
      Files{{history_file(job.directory, job.plane.roster().generation),
             encode_launch_line({launch_time_,
                                 step,
                                 job.plane.size(),
                                 job.plane.num_nodes(),
                                 {},
                                 job.regrouped,
                                 boot_id(),
                                 Seconds(launched.time_since_epoch()).count()})}});
  if (job.settings.metrics.tensorboard) {
    files_->events.emplace(job.directory / "tensorboard", launch_time_, step);
  }
  write(take_point(Clock::now()));  // so that a launch which dies young is known
}

void MetricsFeed::add_to(Means& means, std::string_view name, double value, std::int64_t step) {
  const auto found = means.find(name);
  Mean& mean = found != means.end() ? found->second : means[std::string(name)];
  mean = {mean.sum + value, mean.count + 1, step};
}

void MetricsFeed::add_scalar(std::string_view name, double value, std::int64_t step) {
  names_.admit(name);
  add_to(scalars_, name, value, step);
}

void MetricsFeed::add_batch_means(const BatchSums& sums) {
  if (!files_) return;
  const std::int64_t every = job_.settings.metrics.every_steps;
  const auto write_up_to = [&](std::int64_t step) {
    if (batch_means_due_ == 0 || step < batch_means_due_) return;
    write(take_means(batch_means_, Clock::now()));
    batch_means_due_ = 0;
  };
  for (const auto& [step, by_name] : sums) {
    write_up_to(step - 1);
    for (const auto& [name, total] : by_name) {
      add_to(every > 0 ? batch_means_ : scalars_, name, total.sum / total.weight, step);
    }
    if (every > 0) batch_means_due_ = divide_up(step, every) * every;
    write_up_to(step);
  }
}

void MetricsFeed::end_step(const LoaderRecord& loader, Clock::time_point now) {
  const JobRecord& record = job_.record;
  loader_ = &loader;
  useful_samples_ += (record.progress - std::exchange(progress_, record.progress)) *
                     static_cast<double>(loader.reference_batch_size);
  const Settings::Metrics& settings = job_.settings.metrics;
  if (!files_) return;
  if (settings.every_steps > 0 ? record.step % settings.every_steps != 0 : now < point_due_) return;

  write(take_point(now));
  const double spacing = std::clamp(kSpacingShare * Seconds(spent_.in_steps()).count(),
                                    kMinSpacingSeconds, settings.every_seconds);
  point_due_ = after(now, spacing);
  if (now < record_due_) return;
  publish_record();
  record_due_ = after(now, std::max(spacing, kMinRecordSpacingSeconds));
}

void MetricsFeed::finish(int exit_code, Clock::time_point now) {
  if (!files_) return;
  if (batch_means_due_ > 0) write(take_means(batch_means_, now));
  Point point = take_point(now);
  point.exit_code = exit_code;
  write(std::move(point));
}

MetricsFeed::Mark MetricsFeed::mark() const {
  return {job_.record.step, job_.record.samples, job_.record.progress, spent_};
}

std::map<std::string, double> MetricsFeed::values_since(const Mark& before) const {
  const JobRecord& record = job_.record;
  const auto steps = static_cast<double>(record.step - before.step);
  const double seconds = Seconds(spent_.in_steps() - before.spent.in_steps()).count();
  if (loader_ == nullptr || steps <= 0 || seconds <= 0) return {};
  const auto per_step = [&](Activity part) {
    return Seconds(spent_.of(part) - before.spent.of(part)).count() / steps;
  };
  std::map<std::string, double> values{
      {"throughput", static_cast<double>(record.samples - before.samples) / seconds},
      {"goodput", useful_samples_ / seconds},
      {"step_time", seconds / steps},
      {"sync_time", per_step(Activity::kSync)},
      {"data_time", per_step(Activity::kData)},
      {"batch_size", static_cast<double>(loader_->batch_size)},
      {"gain", (record.progress - before.progress) / steps},
      {"replicas", job_.plane.size()}};
  if (loader_->grad_sqr() > 0) {
    values["noise_scale"] = loader_->noise.grad_var(1) / loader_->grad_sqr();
  }
  return values;
}

Point MetricsFeed::take_means(Means& means, Clock::time_point now) const {
  Point point{.time = launch_time_ + seconds_between(launched_, now), .step = job_.record.step};
  std::ranges::transform(spent_, point.seconds.begin(),
                         [](Clock::duration time) { return Seconds(time).count(); });
  for (auto& [name, mean] : means) {
    if (mean.count == 0) continue;
    point.scalars[name] = {mean.step, mean.sum / static_cast<double>(mean.count)};
    mean = {};
  }
  return point;
}

Point MetricsFeed::take_point(Clock::time_point now) {
  Point point = take_means(scalars_, now);
  point.values = values_since(last_point_);
  point.straggler = std::exchange(straggler_, std::nullopt);
  last_point_ = mark();
  useful_samples_ = 0;
  return point;
}

void MetricsFeed::write(Point point) {
  constexpr std::size_t kBytesPerScalar = 128;
  const std::size_t bytes = kBytesPerScalar * point.scalars.size();
  std::string what = fmt::format("the metrics of step {}", point.step);
  queue_.submit(std::move(what), bytes, [files = files_, held = std::move(point)] {
    files->history.append(encode_point_line(held));
    if (files->events) files->events->write(held);
    return std::string();
  });
}

void MetricsFeed::publish_record() {
  const std::filesystem::path path = job_.directory / kHistoryFolder / kRecentRecordFile;
  queue_.submit(path.string(), job_.record.profile.size() * sizeof(ProfileTable::value_type),
                [path, record = job_.record] {
                  replace_file(path, encode_job_record(record), {.durable = false});
                  return std::string();
                });
}

}  // namespace limber
