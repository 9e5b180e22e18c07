#include "report_data.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <limits>
#include <utility>

#include "inputs/allocations.hpp"
#include "limber/base/error.hpp"
#include "limber/base/internal/files.hpp"
#include "limber/checkpoint/internal/survey.hpp"

namespace limber::cli {
namespace {

using Kind = TimeShare::Kind;

constexpr std::size_t kMaxRecordBytes = std::size_t{64} << 20;

bool finished(const LaunchHistory& launch) {
  return !launch.points.empty() && launch.points.back().exit_code == exit_code::kFinished;
}

// The time that a launch had spent when it went past `step`, interpolated between points.
PerActivity<double> seconds_up_to(const LaunchHistory& launch, std::int64_t step) {
  Point before{.step = launch.step};
  for (const Point& point : launch.points) {
    if (point.step > step) {
      const double reach = static_cast<double>(step) - static_cast<double>(before.step);
      const double span = static_cast<double>(point.step) - static_cast<double>(before.step);
      for (std::size_t i = 0; reach > 0 && i < before.seconds.size(); ++i) {
        before.seconds[i] += reach / span * (point.seconds[i] - before.seconds[i]);
      }
      break;
    }
    before.step = point.step;
    before.seconds = point.seconds;
  }
  return before.seconds;
}

std::vector<TimeShare> account_for_time(const std::vector<LaunchHistory>& launches) {
  PerActivity<double> kept{};
  double redone = 0;
  double starting_again = 0;
  double down = 0;
  std::int64_t lasting_step = std::numeric_limits<std::int64_t>::max();
  for (auto launch = launches.rbegin(); launch != launches.rend(); ++launch) {
    const auto all = launch->points.empty() ? PerActivity<double>{} : launch->points.back().seconds;
    PerActivity<double> lasting = seconds_up_to(*launch, lasting_step);
    lasting.of(Activity::kStartUp) = all.of(Activity::kStartUp);
    for (std::size_t i = 0; i < all.size(); ++i) redone += std::max(0.0, all[i] - lasting[i]);
    // Giving a finished job more to do is no restart.
    if (const auto earlier = launch + 1; earlier != launches.rend() && !finished(*earlier)) {
      down += std::max(0.0, launch->time - end_of(*earlier));
      starting_again += std::exchange(lasting.of(Activity::kStartUp), 0);
    }
    for (std::size_t i = 0; i < all.size(); ++i) kept[i] += std::max(0.0, lasting[i]);
    lasting_step = std::min(lasting_step, launch->step);
  }
  return {
      {"computing micro-batches", "more replicas or faster kernels would help most", Kind::kStep,
       kept.of(Activity::kCompute)},
      {"waiting for data", "raise the loader's prefetch_threads, or make its fetch cheaper",
       Kind::kStep, kept.of(Activity::kData)},
      {"reducing gradients",
       "a larger batch or fewer replicas would help, unless it is a wait for a slower rank",
       Kind::kStep, kept.of(Activity::kSync)},
      {"updating weights", "a larger batch would need fewer updates", Kind::kStep,
       kept.of(Activity::kUpdate)},
      {"evaluating", "evaluate less often, or on fewer samples", Kind::kBetweenSteps,
       kept.of(Activity::kEvaluation)},
      {"checkpointing", "save less often", Kind::kBetweenSteps, kept.of(Activity::kCheckpoint)},
      {"starting up", "the job is short, or slow to load its data", Kind::kBetweenSteps,
       kept.of(Activity::kStartUp)},
      {"other code between steps", "mark it with job.scope and take a trace", Kind::kBetweenSteps,
       kept.of(Activity::kOther)},
      {"waiting for restarts", "the job was paused or in a queue", Kind::kRestart, down},
      {"starting again after restarts", "load less before the first step, or restart less often",
       Kind::kRestart, starting_again},
      {"work lost to restarts", "checkpoint more often", Kind::kRestart, redone},
  };
}

// The checkpoint's record, unless the running job has published a later one.
std::optional<JobRecord> latest_record(const std::filesystem::path& directory,
                                       std::vector<std::string>& notes) {
  std::optional<JobRecord> record;
  try {
    if (newest_checkpoint_step(directory)) record = read_job_record(directory);
  } catch (const Error& error) {
    notes.emplace_back(error.what());
  }
  const std::filesystem::path path = directory / kHistoryFolder / kRecentRecordFile;
  try {
    if (const auto text = read_small_file(path, kMaxRecordBytes)) {
      JobRecord recent = decode_job_record(*text);
      if (!record ||
          std::pair(recent.launches, recent.step) > std::pair(record->launches, record->step)) {
        record = std::move(recent);
      }
    }
  } catch (const Error& error) {
    notes.push_back(fmt::format("{}: {}", path.string(), error.what()));
  }
  return record;
}

void predict(ReportData& data) {
  const JobRecord& record = *data.record;
  data.fit = fit_model(record.profile);
  if (record.loaders.empty()) return;
  const auto& [name, loader] = *std::ranges::max_element(
      record.loaders, {}, [](const auto& entry) { return entry.second.effective_samples; });
  const BatchLimits limits{loader.reference_batch_size, loader.initial_batch_size,
                           loader.max_batch_size.value_or(loader.initial_batch_size),
                           loader.max_local_batch_size};
  std::optional<GradientNoise> noise;
  if (loader.noise.weight > 0) noise = {loader.grad_sqr(), loader.grad_var()};
  const ThroughputModel& model = data.fit->model;
  const int per_node = default_replicas_per_node(model.measured());
  const std::set<int> counts = replica_counts(default_max_replicas(model.measured()), per_node);
  data.scaling = plan_scaling(model, packed_on_nodes(counts, per_node), limits, noise);
  data.scaled_loader = name;
}

}  // namespace

double end_of(const LaunchHistory& launch) {
  return launch.points.empty() ? launch.time : std::max(launch.time, launch.points.back().time);
}

ReportData gather_report(const std::filesystem::path& job_directory) {
  ReportData data{.name = std::filesystem::canonical(job_directory).filename()};
  try {
    data.launches = read_history(job_directory, data.notes);
  } catch (const Error& error) {
    data.notes.emplace_back(error.what());
  }
  data.time = account_for_time(data.launches);
  for (const TimeShare& share : data.time) data.total_seconds += share.seconds;
  if (!data.launches.empty()) {
    for (const Point& point : data.launches.back().points) {
      if (point.straggler) data.straggler = point.straggler;
    }
  }
  data.record = latest_record(job_directory, data.notes);
  try {
    if (data.record && !data.record->profile.empty()) predict(data);
  } catch (const Error& error) {
    data.notes.push_back(fmt::format("no prediction: {}", error.what()));
  }
  return data;
}

std::string describe_bottleneck(const ReportData& data) {
  const bool stepped = std::ranges::any_of(data.launches, [](const LaunchHistory& launch) {
    return !launch.points.empty() && launch.points.back().step > launch.step;
  });
  if (!stepped || !(data.total_seconds > 0)) {
    return "No step has been recorded yet, so there is no bottleneck to name.";
  }
  const TimeShare& largest = *std::ranges::max_element(data.time, {}, &TimeShare::seconds);
  std::string text = fmt::format("The bottleneck is {}, at {:.0f}% of the time: {}.", largest.label,
                                 100 * largest.seconds / data.total_seconds, largest.advice);
  // A pause says nothing of why the steps are slow.
  if (largest.kind == Kind::kRestart) {
    const TimeShare& running = *std::ranges::max_element(data.time, {}, [](const TimeShare& share) {
      return share.kind == Kind::kRestart ? 0 : share.seconds;
    });
    text += fmt::format(" Apart from restarts, it is {}: {}.", running.label, running.advice);
  }
  if (data.straggler) {
    text += fmt::format(" Rank {} is persistently slower than its peers.", *data.straggler);
  }
  return text;
}

}  // namespace limber::cli
