#include "report_data.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "control/job_watch.hpp"
#include "inputs/allocations.hpp"
#include "limber/base/error.hpp"
#include "limber/base/internal/files.hpp"
#include "limber/checkpoint/internal/survey.hpp"
#include "limber/runtime/internal/planning.hpp"

namespace limber::cli {
namespace {

using Kind = TimeShare::Kind;

constexpr std::size_t kMaxRecordBytes = std::size_t{64} << 20;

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
  data.fit = fit_job(record);
  if (record.loaders.empty()) return;
  const auto& [name, loader] = *std::ranges::max_element(
      record.loaders, {}, [](const auto& entry) { return entry.second.effective_samples; });
  const BatchLimits limits = recorded_limits(loader);
  std::optional<GradientNoise> noise;
  if (loader.noise.weight > 0) noise = {loader.grad_sqr(), loader.grad_var()};
  const ThroughputModel& model = data.fit->model;
  const int per_node = default_replicas_per_node(model.measured());
  const std::set<int> counts = replica_counts(default_max_replicas(model.measured()), per_node);
  data.scaling = plan_scaling(model, packed_on_nodes(counts, per_node), limits, noise);
  data.scaled_loader = name;
}

void find_state(const std::filesystem::path& directory, ReportData& data) {
  const std::vector<Timeline::Launch>& launches = data.timeline.launches;
  if (!launches.empty()) data.step = launches.back().last_step();
  if (const std::optional<JobStatus> status = JobWatch(directory).look()) {
    data.state = state_text(*status);
    data.step = status->step;
  } else if (!launches.empty()) {
    const std::optional<int> code = launches.back().exit_code();
    data.state = name_of(code ? state_after(*code) : JobStatus::State::kFailed);
  }
}

bool more_replicas_pay(const ReportData& data) {
  if (!data.scaling || data.timeline.launches.empty()) return true;
  return data.scaling->allocations.at(data.scaling->last_paying).allocation.num_replicas >
         data.timeline.launches.back().history.replicas;
}

ReportData gather_report(const std::filesystem::path& directory) {
  ReportData data;
  try {
    data.timeline = make_timeline(read_history(directory, data.notes), data.notes);
    find_state(directory, data);
  } catch (const Error& error) {
    data.notes.emplace_back(error.what());
    data.state = "last seen";
  }
  if (!data.timeline.launches.empty()) {
    for (const Point& point : data.timeline.launches.back().history.points) {
      if (point.straggler) data.straggler = point.straggler;
    }
  }
  data.record = latest_record(directory, data.notes);
  try {
    if (data.record && !data.record->profile.empty()) predict(data);
  } catch (const Error& error) {
    data.notes.push_back(fmt::format("no prediction: {}", error.what()));
  }
  data.time = account_for_time(data.timeline, more_replicas_pay(data));
  return data;
}

// The shortest end of its path that no other has.
std::string name_among(const std::filesystem::path& path,
                       const std::vector<std::filesystem::path>& all) {
  std::string name = path.filename();
  const auto is_alike = [&](const std::filesystem::path& other) {
    return other != path && other.string().ends_with('/' + name);
  };
  for (auto rest = path.parent_path(); std::ranges::any_of(all, is_alike);
       rest = rest.parent_path()) {
    name = rest.filename() / name;
    if (!rest.has_relative_path()) return path;
  }
  return name;
}

}  // namespace

std::vector<ReportData> gather_reports(const std::vector<std::filesystem::path>& job_directories) {
  std::vector<std::filesystem::path> paths;
  paths.reserve(job_directories.size());
  for (const std::filesystem::path& directory : job_directories) {
    paths.push_back(std::filesystem::canonical(directory));
  }
  std::vector<ReportData> runs;
  for (const std::filesystem::path& path : paths) {
    runs.push_back(gather_report(path));
    runs.back().name = name_among(path, paths);
  }
  return runs;
}

std::string describe_bottleneck(const ReportData& data) {
  const bool stepped = std::ranges::any_of(data.timeline.launches, [](const auto& launch) {
    return launch.last_step() > launch.history.step;
  });
  if (!stepped || !(data.timeline.total_seconds() > 0)) {
    return "No step has been recorded yet, so there is no bottleneck to name.";
  }
  const TimeShare& largest = *std::ranges::max_element(data.time, {}, &TimeShare::seconds);
  std::string text = fmt::format("The bottleneck is {}, at {:.0f}% of the time: {}.", largest.label,
                                 largest.percent, largest.advice);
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
