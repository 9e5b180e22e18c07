#include <algorithm>
#include <cmath>
#include <memory>
#include <nlohmann/json.hpp>

#include "commands.hpp"
#include "control/stop_job.hpp"
#include "launcher/run_options.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/base/internal/fresh_look.hpp"
#include "limber/checkpoint/internal/job_directory.hpp"
#include "limber/metrics/internal/wording.hpp"
#include "printable.hpp"

namespace limber::cli {
namespace {

using nlohmann::ordered_json;
using State = JobStatus::State;

struct Options {
  std::string directory;
  bool json = false;
  double timeout = RunOptions().stop_timeout;
};

JobStatus first_look(JobWatch& watch, const std::string& directory) {
  require(is_folder(directory), "DIR", fmt::format("\"{}\"", directory), "be a job's directory");
  require_outside_checkpoints("DIR", directory);
  std::optional<JobStatus> status = watch.look();
  if (!status) throw Error(fmt::format("no job has run in {}", printable(directory)));
  return std::move(*status);
}

double seconds_ago(const CheckpointStamp& save) {
  return std::max(0.0, Seconds(std::chrono::system_clock::now() - save.time).count());
}

template <class Value>
ordered_json or_null(const std::optional<Value>& value) {
  return value ? ordered_json(*value) : ordered_json();
}

void print_json(const JobStatus& status) {
  ordered_json save;
  if (status.last_save) {
    save = {{"step", status.last_save->step}, {"seconds_ago", seconds_ago(*status.last_save)}};
  }
  const ordered_json root{{"state", name_of(status.state)},
                          {"detail", status.detail},
                          {"step", status.step},
                          {"replicas", or_null(status.replicas)},
                          {"nodes", or_null(status.nodes)},
                          {"samples_per_second", or_null(status.samples_per_second)},
                          {"seconds_left", or_null(status.seconds_left)},
                          {"last_save", save},
                          {"exit_code", or_null(status.exit_code)}};
  fmt::print("{}\n", root.dump(2));
}

void print_text(const JobStatus& status) {
  const auto row = [](const char* name, const auto& value) {
    fmt::print("{:11}{}\n", name, value);
  };
  row("state", state_text(status));
  row("step", status.step);
  if (status.replicas) {
    row("replicas", fmt::format("{}{}", *status.replicas,
                                status.nodes ? " on " + count_text(*status.nodes, "node") : ""));
  }
  if (status.samples_per_second) {
    row("rate", quantity_text(*status.samples_per_second) + " samples/s");
  }
  if (status.seconds_left && status.state != State::kFinished) {
    row("time left", duration_text(std::ceil(*status.seconds_left)));
  }
  row("last save", status.last_save
                       ? fmt::format("step {}, {} ago", status.last_save->step,
                                     duration_text(std::round(seconds_ago(*status.last_save))))
                       : "none yet");
}

int show_status(const Options& options) {
  JobWatch watch(options.directory);
  const JobStatus status = first_look(watch, options.directory);
  options.json ? print_json(status) : print_text(status);
  return exit_code::kFinished;
}

int stop(const Options& options) {
  require(options.timeout > 0, "--timeout", options.timeout, "be above 0 seconds");
  JobWatch watch(options.directory);
  JobStatus status = first_look(watch, options.directory);
  const bool ran =
      status.state == State::kRunning || status.lease.holder == LeaseView::Holder::kExists;
  if (ran) status = stop_job(watch, status, Seconds(options.timeout));
  const std::string outcome =
      fmt::format("{} at step {}; {}", state_text(status), status.step,
                  status.last_save ? fmt::format("step {} is saved", status.last_save->step)
                                   : "nothing is saved");
  if (ran && status.state == State::kFailed) throw Error("the job has " + outcome);
  fmt::print("the job {} {}\n", ran ? "has" : "had already", outcome);
  return exit_code::kFinished;
}

}  // namespace

Command status_command() {
  const auto options = std::make_shared<Options>();
  return {.name = "status",
          .summary = "Show whether a job runs, how far it is, and when it was last saved",
          .example = "limber status runs/mnist\nlimber status runs/mnist --json",
          .arguments = {{"DIR", &options->directory, "The job directory", true},
                        {"--json", &options->json, "Print one JSON object"}},
          .run = [options] { return show_status(*options); }};
}

Command stop_command() {
  const auto options = std::make_shared<Options>();
  return {.name = "stop",
          .summary = "Save and stop a job under any launcher, and wait until it has",
          .example = "limber stop runs/mnist",
          .arguments = {{"DIR", &options->directory, "The job directory", true},
                        {"--timeout", &options->timeout, "Seconds to wait for the job to stop"}},
          .run = [options] { return stop(*options); }};
}

}  // namespace limber::cli
