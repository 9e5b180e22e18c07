#include "job_watch.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "limber/base/error.hpp"
#include "limber/metrics/internal/history.hpp"
#include "limber/metrics/internal/wording.hpp"

namespace limber::cli {
namespace {

using Holder = LeaseView::Holder;
using State = JobStatus::State;

constexpr Seconds kNotableSilence{2};

bool is_recent(const LeaseView& lease) {
  const LaunchStatus status = decode_launch_status(lease.status).value_or(LaunchStatus());
  return lease.silence < std::max(Seconds(status.patience_seconds), kNotableSilence);
}

void take_over(JobStatus& status, const LaunchStatus& said) {
  status.step = said.step.value_or(status.step);
  status.replicas = said.replicas;
  status.nodes = said.nodes;
  status.samples_per_second = said.samples_per_second;
  status.seconds_left = said.seconds_left;
  status.exit_code = said.exit_code;
}

// For a launch that has left no status: an earlier Limber's, or one whose lease was not copied.
std::optional<LaunchStatus> status_in_history(const std::filesystem::path& directory,
                                              std::uint64_t generation) {
  const std::optional<LaunchHistory> launch = read_end_of_launch(directory, generation);
  if (!launch) return std::nullopt;
  LaunchStatus status{.step = launch->step, .replicas = launch->replicas, .nodes = launch->nodes};
  for (const Point& point : launch->points) {
    status.step = point.step;
    status.exit_code = point.exit_code;
    const auto rate = point.values.find("throughput");
    if (rate != point.values.end()) status.samples_per_second = rate->second;
  }
  return status;
}

std::string describe_silence(const LeaseView& lease) {
  return fmt::format("no sign of life for {}", duration_text(lease.silence.count()));
}

std::string describe_running(const LeaseView& lease, bool began) {
  if (lease.silence >= kNotableSilence) return describe_silence(lease);
  if (lease.told_to_stop) return "stopping";
  return began ? "" : "starting";
}

void judge_ending(JobStatus& status, bool has_left_word) {
  const LeaseView& lease = status.lease;
  if (status.exit_code) {
    status.state = state_after(*status.exit_code);
    if (status.state == State::kFinished) status.seconds_left = 0;
    if (status.state == State::kFailed)
      status.detail = fmt::format("exit code {}", *status.exit_code);
  } else if (lease.holder == Holder::kExists) {
    status.detail = describe_silence(lease);
  } else if (!has_left_word && status.last_save && lease.last_heard == LeaseView().last_heard) {
    status.state = State::kStopped;
    status.detail = "only its checkpoints are here";
  } else {
    status.detail = lease.holder == Holder::kReleased ? "it did not start" : "killed";
  }
}

}  // namespace

std::filesystem::path launcher_folder(const std::filesystem::path& job_directory) {
  return job_directory / "launcher";
}

const char* name_of(State state) {
  constexpr std::array kNames{"running", "stopped", "finished", "failed"};
  return kNames.at(static_cast<std::size_t>(state));
}

State state_after(int code) {
  if (code == exit_code::kFinished) return State::kFinished;
  return code == exit_code::kStopped ? State::kStopped : State::kFailed;
}

std::string state_text(const JobStatus& status) {
  return name_of(status.state) + (status.detail.empty() ? "" : " (" + status.detail + ")");
}

bool is_alive(const LeaseView& lease) {
  return lease.holder == Holder::kExists && is_recent(lease);
}

std::optional<JobStatus> JobWatch::look() {
  // A launcher outlives its ranks, so theirs is looked at again once it is known to have ended.
  JobStatus status{.lease = job_.look()};
  const LeaseView launcher = is_alive(status.lease) ? LeaseView() : launcher_.look();
  if (launcher.generation > 0) status.lease = job_.look();
  const LeaseView& lease = status.lease;
  if (lease.generation == 0 && launcher.generation == 0) return std::nullopt;

  status.last_save = newest_checkpoint_stamp(directory_);
  if (status.last_save) status.step = status.last_save->step;
  std::optional<LaunchStatus> said = decode_launch_status(lease.status);
  if (!said) said = status_in_history(directory_, lease.generation);
  if (said) take_over(status, *said);
  // After its last pulse, rank 0 may have recorded a step, and its survivors saved one.
  if (said && said->step && lease.holder == Holder::kGone) {
    const std::optional<LaunchStatus> recorded = status_in_history(directory_, lease.generation);
    if (recorded) status.step = std::max(status.step, recorded->step.value_or(0));
  }
  if (status.last_save && status.last_save->generation == lease.generation) {
    status.step = std::max(status.step, status.last_save->step);
  }
  const std::optional<LaunchStatus> launcher_said = decode_launch_status(launcher.status);
  if (launcher_said && !said) status.replicas = launcher_said->replicas;

  if (is_alive(lease)) {
    status.detail = describe_running(lease, said && said->step);
  } else if (is_alive(launcher)) {
    status.detail = lease.holder == Holder::kExists ? describe_silence(lease)
                    : lease.generation == 0         ? "starting"
                                                    : "`limber run` is between launches";
  } else if (lease.members_remain && is_recent(lease) && status.exit_code != exit_code::kFinished) {
    status.detail = "rank 0 has gone, and the others are saving or regrouping";
  } else {
    // It also knows of a stop between launches, and of ranks that failed outside limber::run.
    if (launcher_said && launcher_said->exit_code &&
        launcher_said->job_generation == lease.generation &&
        launcher.last_heard >= lease.last_heard) {
      status.exit_code = launcher_said->exit_code;
    }
    judge_ending(status, said.has_value());
    return status;
  }
  status.state = State::kRunning;
  status.exit_code.reset();
  return status;
}

}  // namespace limber::cli
