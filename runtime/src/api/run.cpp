#include "limber/runtime/run.hpp"

#include <cmath>
#include <thread>

#include "api/group_run.hpp"
#include "launch/launch_reader.hpp"
#include "launch/settings_reader.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/base/internal/standard_streams.hpp"
#include "limber/checkpoint/internal/job_directory.hpp"
#include "limber/checkpoint/internal/lease_watch.hpp"

namespace limber {
namespace {

GroupOptions with_settings(GroupOptions launch, const Process& process) {
  const Settings& settings = process.settings;
  launch.interface = settings.network.interface;
  launch.timeouts = {.start = Seconds(settings.timeout.start),
                     .heartbeat = Seconds(settings.timeout.heartbeat),
                     .collective = Seconds(settings.timeout.collective)};
  launch.cancelled = [&process] { return stop_signalled() || process.stop_requested; };
  return launch;
}

bool was_elastic(const std::filesystem::path& directory) {
  try {
    return !directory.empty() && read_elastic_status(directory).roster;
  } catch (const Error&) {
    return false;  // Taking the lease will say what is wrong.
  }
}

int run_groups(Process& process, const Logger& log, const std::function<void(Job&)>& trainer) {
  const auto make_membership = [&] {
    return &process.membership.emplace(process.settings, process.launch, process.lease,
                                       process.lease_hooks(), process.held, log);
  };
  const std::filesystem::path& directory = process.launch.directory;
  if (!process.settings.elastic.min_replicas) {
    if (was_elastic(directory)) make_membership()->require_vacant();
    process.membership.reset();
    return run_group(process, process.launch, trainer).code;
  }
  require(!directory.empty(), "LIMBER_DIR", "unset", "be set with elastic.min_replicas");
  Membership& membership = *make_membership();
  Membership::Next next = membership.arrive();
  while (const auto* const group = std::get_if<GroupOptions>(&next)) {
    const GroupOutcome outcome = run_group(process, *group, trainer);
    if (process.gpu) membership.note_gpu(process.gpu->index());
    next = membership.go_on_after(outcome);
  }
  return std::get<int>(next);
}

/// Keeps a launcher from restarting a job that `limber stop` has ended.
class StopOrderCode {
 public:
  StopOrderCode() = default;
  explicit StopOrderCode(const std::filesystem::path& directory)
      : directory_(directory), code_(exit_code_after_stop_order()), earlier_(generation_told()) {}

  [[nodiscard]] std::optional<int> in_place_of(int code) const {
    if (code != exit_code::kStopped && code != exit_code::kRestart) return std::nullopt;
    const std::optional<std::uint64_t> told = generation_told();
    return told && told != earlier_ ? std::optional(code_) : std::nullopt;
  }

 private:
  [[nodiscard]] std::optional<std::uint64_t> generation_told() const {
    if (directory_.empty() || code_ == exit_code::kStopped) return std::nullopt;
    return generation_told_to_stop(directory_);
  }

  std::filesystem::path directory_;
  int code_ = exit_code::kStopped;
  std::optional<std::uint64_t> earlier_;  // an order that was not meant for this launch
};

// When a node joins or restarts, each of torchrun's agents stops its workers in its own time. One
// that exits before its own agent has asked counts as a failure there.
void await_own_agent(Process& process) {
  constexpr double kPatienceSeconds = 10;
  process.membership.reset();
  process.lease.reset();
  const double time_left =
      process.settings.limit.seconds.value_or(INFINITY) - seconds_since(process.launched);
  const auto deadline = deadline_after(Seconds(std::min(kPatienceSeconds, time_left - 1)));
  while (!stop_signalled() && Clock::now() < deadline) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
}

int leave(Process& process, const StopOrderCode& stop_code, int code) {
  process.note_exit_code(code);
  const int shown = stop_code.in_place_of(code).value_or(exit_code_under(process.supervisor, code));
  const bool restarts = shown == exit_code::kStopped || shown == exit_code::kRestart;
  if (restarts && has_several_agents(read_environment())) await_own_agent(process);
  if (code != exit_code::kStopped) return shown;
  // `limber run` passes the order on as a SIGTERM, which may find this rank already leaving.
  const std::filesystem::path& directory = process.launch.directory;
  if (!directory.empty() && generation_told_to_stop(directory)) expect_stop_signal();
  answer_stop_signals();
  return shown;
}

}  // namespace

int run(const std::function<void(Job&)>& trainer) {
  return run(Settings(), trainer);
}

int run(const Settings& settings, const std::function<void(Job&)>& trainer) {
  Process process;
  StopOrderCode stop_code;
  Logger log = Logger::to_stderr("limber");
  try {
    open_standard_streams();
    const Variables variables = read_environment();
    process.settings = read_settings(settings, variables);
    process.launch = with_settings(
        read_launch(variables, process.settings.elastic.min_replicas.has_value()), process);
    log = logger_for(process.launch, process.settings);
    require_outside_checkpoints("LIMBER_DIR", process.launch.directory);
    process.supervisor = read_supervisor(variables);
    stop_code = StopOrderCode(process.launch.directory);
    process.status.update([&](LaunchStatus& status) {
      status.replicas = process.launch.size;
      // The others first wait that long for a frozen rank 0, and then for each other.
      const int waits = process.settings.elastic.min_replicas ? 2 : 1;
      status.patience_seconds = waits * process.settings.timeout.heartbeat;
    });
    return leave(process, stop_code, run_groups(process, log, trainer));
  } catch (const std::exception& error) {
    log.error("{}", error.what());
    return leave(process, stop_code, exit_code_of(error));
  }
}

}  // namespace limber
