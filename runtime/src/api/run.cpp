#include "limber/runtime/run.hpp"

#include "adaptdl/supervisor_client.hpp"
#include "common/signals.hpp"
#include "engine/job_core.hpp"
#include "launch/launch_reader.hpp"
#include "launch/settings_reader.hpp"
#include "telemetry/progress_line.hpp"

namespace limber {
namespace {

int exit_code_of(const std::exception& error) {
  if (const auto* failure = dynamic_cast<const GroupFailure*>(&error))
    return exit_code_for(*failure);
  return dynamic_cast<const UsageError*>(&error) != nullptr ? exit_code::kBadUsage
                                                            : exit_code::kFailed;
}

GroupOptions with_settings(GroupOptions launch, const Settings& settings) {
  launch.interface = settings.network.interface;
  launch.timeouts = {.start = Seconds(settings.timeout.start),
                     .heartbeat = Seconds(settings.timeout.heartbeat),
                     .collective = Seconds(settings.timeout.collective)};
  launch.cancelled = stop_signalled;
  return launch;
}

std::optional<Lease> lease_directory(const GroupOptions& launch, const Logger& log) {
  if (launch.rank != 0 || launch.directory.empty()) return std::nullopt;
  bool cancelled = false;
  try {
    return Lease::acquire(launch.directory, launch.timeouts.heartbeat, log,
                          [&] { return cancelled = stop_signalled(); });
  } catch (const Error& error) {
    if (cancelled) throw GroupFailure(GroupFailure::Kind::kCancelled, error.what());
    throw;
  }
}

// Tells the peers, who save, and returns this rank's exit code.
int give_up(JobCore& core, const std::exception& error) {
  core.log.error("{}", error.what());
  core.telemetry.note_failure(error);
  const bool retry = core.memory_guard.note_failure(error);
  core.plane.expect_departures();
  core.plane.fail({GroupFailure::Kind::kPeerLost,
                   fmt::format("rank {} failed: {}", core.plane.rank(), error.what())});
  return retry ? exit_code::kRestart : exit_code_of(error);
}

int train(JobCore& core, const std::function<void(Job&)>& trainer) {
  try {
    trainer(core.job);
    core.check_alive();
    core.position.end_program();
    core.checkpointer.warn_of_unsaved_steps();
    // The trainer's objects are gone, so nothing may be saved from here on.
    core.plane.on_failure({});
    core.plane.expect_departures();
    core.plane.barrier("the end of the trainer");
    return exit_code::kFinished;
  } catch (const Interrupt&) {
    return core.interrupted_with.value_or(exit_code::kFailed);
  } catch (const std::exception& error) {
    return core.interrupted_with ? *core.interrupted_with : give_up(core, error);
  } catch (...) {
    return give_up(core, Error("the trainer threw something that is not a std::exception"));
  }
}

}  // namespace

int run(const std::function<void(Job&)>& trainer) {
  return run(Settings(), trainer);
}

int run(const Settings& settings, const std::function<void(Job&)>& trainer) {
  const SignalScope signals;
  const auto launched = Clock::now();
  Logger log = Logger::to_stderr("limber");
  std::optional<SupervisorClient> supervisor;
  try {
    const Variables variables = read_environment();
    const Settings merged = read_settings(settings, variables);
    GroupOptions launch = with_settings(read_launch(variables), merged);
    log = Logger::to_stderr(launch.size > 1 ? fmt::format("limber[{}]", launch.rank) : "limber",
                            log_level(merged));
    log = over_progress_line(log, log_level(merged));
    supervisor = read_supervisor(variables);
    discover_rank_0(supervisor, launch, log);
    std::optional<Lease> lease = lease_directory(launch, log);
    if (lease) launch.generation = lease->generation();
    JobCore core(merged, launch, std::move(lease), log, launched);
    if (launch.rank == 0) core.hints.begin(launch.directory, supervisor, launch.size, log);
    const int code = train(core, trainer);
    core.telemetry.finish(code);
    return exit_code_under(supervisor, code);
  } catch (const std::exception& error) {
    log.error("{}", error.what());
    return exit_code_under(supervisor, exit_code_of(error));
  }
}

}  // namespace limber
