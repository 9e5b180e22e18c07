#include "limber/runtime/run.hpp"

#include "adaptdl/supervisor_client.hpp"
#include "engine/job_core.hpp"
#include "launch/launch_reader.hpp"
#include "launch/settings_reader.hpp"
#include "limber/base/internal/standard_streams.hpp"
#include "limber/checkpoint/internal/job_directory.hpp"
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
  core.job.log.error("{}", error.what());
  core.stops.note_unwinding();  // for handles that outlive the trainer
  core.telemetry.note_failure(error);
  const bool retry = core.memory_guard.note_failure(error);
  core.job.plane.expect_departures();
  core.job.plane.fail({GroupFailure::Kind::kPeerLost,
                       fmt::format("rank {} failed: {}", core.job.plane.rank(), error.what())});
  if (core.stops.saved_while_unwinding()) return exit_code::kStopped;
  return retry ? exit_code::kRestart : exit_code_of(error);
}

// A job must not pass for a success when its last steps are unsaved, or its weights ruined.
void judge_ending(JobCore& core) {
  const JobRecord& record = core.job.record;
  const std::int64_t saved = std::max<std::int64_t>(core.checkpointer.last_saved_step(), 0);
  const bool saves = core.job.plane.rank() == 0 && core.checkpointer.enabled();
  if (core.stops.phase() == Phase::kUpdating) {
    core.job.log.warn(
        "an exception left the update of step {} half done, so nothing was saved after it; call "
        "step.commit() before the code that may throw",
        record.step + 1);
  } else if (saves && record.step > saved) {
    core.job.log.warn("steps {} to {} are not saved; a custom loader must end with end_pass()",
                      saved + 1, record.step);
  }
  // One may be a bad batch, which a restart would only meet again.
  if (record.skipped_in_a_row == 1) {
    core.job.job_log.warn("the last gradient was not finite, so the weights may be ruined");
  } else if (record.skipped_in_a_row > 1) {
    // The trainer's objects are gone, so no rank may save when another leaves.
    core.job.plane.on_failure({});
    core.stops.fail_together(
        fmt::format("the job has ended on {} steps whose gradient was not finite, so its weights "
                    "are taken to be "
                    "ruined; the learning rate may be too high{}",
                    record.skipped_in_a_row, core.checkpointer.fall_back()));
  }
}

int train(JobCore& core, const std::function<void(Job&)>& trainer) {
  Job job = core.make_job();
  try {
    trainer(job);
    core.stops.check_alive();
    core.position.end_program();
    judge_ending(core);
    // The trainer's objects are gone, so nothing may be saved from here on.
    core.job.plane.on_failure({});
    core.job.plane.expect_departures();
    core.job.plane.barrier("the end of the trainer");
    return exit_code::kFinished;
  } catch (const Interrupt&) {
    return core.stops.interrupted_with().value_or(exit_code::kFailed);
  } catch (const std::exception& error) {
    const std::optional<int> code = core.stops.interrupted_with();
    return code ? *code : give_up(core, error);
  } catch (...) {
    return give_up(core, Error("the trainer threw something that is not a std::exception"));
  }
}

Logger logger_for(const GroupOptions& launch, const Settings& settings) {
  const std::string name = launch.size > 1 ? fmt::format("limber[{}]", launch.rank) : "limber";
  return over_progress_line(Logger::to_stderr(name, log_level(settings)), log_level(settings));
}

// One group's life, from finding the peers to this rank's exit code.
int run_group(Process& process, const std::function<void(Job&)>& trainer) {
  GroupOptions launch = process.launch;
  const Logger log = logger_for(launch, process.settings);
  discover_rank_0(process.supervisor, launch, log);
  std::optional<Lease> lease = lease_directory(launch, log);
  if (lease) launch.generation = lease->generation();
  JobCore core(process, launch, std::move(lease), log);
  const int code = train(core, trainer);
  core.telemetry.finish(code);
  return code;
}

int leave(const Process& process, int code) {
  if (code == exit_code::kStopped) answer_stop_signals();
  return exit_code_under(process.supervisor, code);
}

}  // namespace

int run(const std::function<void(Job&)>& trainer) {
  return run(Settings(), trainer);
}

int run(const Settings& settings, const std::function<void(Job&)>& trainer) {
  Process process;
  Logger log = Logger::to_stderr("limber");
  try {
    open_standard_streams();
    const Variables variables = read_environment();
    process.settings = read_settings(settings, variables);
    process.launch = with_settings(read_launch(variables), process.settings);
    log = logger_for(process.launch, process.settings);
    require_outside_checkpoints("LIMBER_DIR", process.launch.directory);
    process.supervisor = read_supervisor(variables);
    return leave(process, run_group(process, trainer));
  } catch (const std::exception& error) {
    log.error("{}", error.what());
    return leave(process, exit_code_of(error));
  }
}

}  // namespace limber
