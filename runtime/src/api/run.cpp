#include "limber/runtime/run.hpp"

#include "api/departure.hpp"
#include "api/group_run.hpp"
#include "launch/launch_reader.hpp"
#include "launch/settings_reader.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/base/internal/standard_streams.hpp"
#include "limber/checkpoint/internal/job_directory.hpp"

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

}  // namespace

int run(const std::function<void(Job&)>& trainer) {
  return run(Settings(), trainer);
}

int run(const Settings& settings, const std::function<void(Job&)>& trainer) {
  Process process;
  Departure departure;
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
    departure = Departure(process.launch.directory);
    process.status.update([&](LaunchStatus& status) {
      status.replicas = process.launch.size;
      // The others first wait that long for a frozen rank 0, and then for each other.
      const int waits = process.settings.elastic.min_replicas ? 2 : 1;
      status.patience_seconds = waits * process.settings.timeout.heartbeat;
    });
    return departure.leave(process, run_groups(process, log, trainer));
  } catch (const std::exception& error) {
    log.error("{}", error.what());
    return departure.leave(process, exit_code_of(error));
  }
}

}  // namespace limber
