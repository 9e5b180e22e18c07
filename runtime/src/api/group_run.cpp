#include "api/group_run.hpp"

#include "engine/job_core.hpp"
#include "launch/settings_reader.hpp"
#include "limber/runtime/run.hpp"
#include "telemetry/progress_line.hpp"

namespace limber {
namespace {

using Cause = GroupOutcome::Cause;

std::optional<Lease> lease_directory(Process& process, const GroupOptions& launch,
                                     const Logger& log) {
  if (launch.rank != 0 || launch.directory.empty()) return std::nullopt;
  bool cancelled = false;
  try {
    return Lease::acquire(
        launch.directory, launch.timeouts.heartbeat, log,
        [&] { return cancelled = stop_signalled(); }, process.lease_hooks());
  } catch (const Error& error) {
    if (cancelled) throw GroupFailure(GroupFailure::Kind::kCancelled, error.what());
    throw;
  }
}

bool is_loss(const std::exception& error) {
  const auto* const failure = dynamic_cast<const GroupFailure*>(&error);
  return failure != nullptr && failure->kind() == GroupFailure::Kind::kPeerLost;
}

bool is_setting_up_again(const JobCore& core) {
  return core.process.regrouped() && !core.stops.caught_up();
}

void end_job(Process& process, int code) {
  if (process.membership) process.membership->end_job(code);
}

// Tells the peers, who save, and returns this rank's exit code.
int give_up(JobCore& core, const std::exception& error) {
  if (core.process.membership && is_loss(error)) return kGroupBroken;
  core.job.log.error("{}", error.what());
  core.stops.note_unwinding();  // for handles that outlive the trainer
  core.telemetry.note_failure(error);
  const bool retry = core.memory_guard.note_failure(error);
  const bool stops = core.stops.saved_while_unwinding();
  const int code = stops ? exit_code::kStopped : retry ? exit_code::kRestart : exit_code_of(error);
  if (!stops && !is_setting_up_again(core)) end_job(core.process, code);
  core.job.plane.expect_departures();
  core.job.plane.fail({GroupFailure::Kind::kPeerLost,
                       fmt::format("rank {} failed: {}", core.job.plane.rank(), error.what())});
  return code;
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
    core.position.end_program(/*went_on=*/core.process.regrouped());
    judge_ending(core);
    // The trainer's objects are gone, so nothing may be saved from here on.
    core.job.plane.on_failure({});
    core.job.plane.expect_departures();
    core.job.plane.barrier("the end of the trainer");
    if (core.process.membership) {
      // No rank may exit before a joiner could see that the job has finished.
      if (core.job.plane.rank() == 0) end_job(core.process, exit_code::kFinished);
      core.job.plane.barrier("the end of the job");
    }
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

GroupOutcome outcome_of(const JobCore& core, int code) {
  GroupOutcome outcome{.code = code,
                       .began_trainer = true,
                       .caught_up = core.stops.caught_up(),
                       .stepped = core.stops.stepped()};
  if (code == kGroupChanges || code == kGroupBroken) {
    outcome.cause = code == kGroupChanges ? Cause::kChange : Cause::kLoss;
    outcome.code = exit_code::kRestart;
  } else if (is_setting_up_again(core) && code != exit_code::kFinished &&
             code != exit_code::kStopped) {
    outcome.cause = Cause::kSetUpFailed;
  } else if (!core.stops.saved_while_unwinding()) {
    end_job(core.process, code);
  }
  return outcome;
}

}  // namespace

int exit_code_of(const std::exception& error) {
  if (const auto* failure = dynamic_cast<const GroupFailure*>(&error))
    return exit_code_for(*failure);
  return dynamic_cast<const UsageError*>(&error) != nullptr ? exit_code::kBadUsage
                                                            : exit_code::kFailed;
}

Logger logger_for(const GroupOptions& group, const Settings& settings) {
  const std::string name = group.size > 1 ? fmt::format("limber[{}]", group.rank) : "limber";
  return over_progress_line(Logger::to_stderr(name, log_level(settings)), log_level(settings));
}

GroupOutcome run_group(Process& process, GroupOptions group,
                       const std::function<void(Job&)>& trainer) {
  const Logger log = logger_for(group, process.settings);
  try {
    if (!process.regrouped()) {
      discover_rank_0(process.supervisor, group, log);
      process.lease = lease_directory(process, group, log);
      if (process.lease) group.generation = process.lease->generation();
      if (process.lease && process.membership) process.membership->note_starting();
    }
    JobCore core(process, group, log);
    const GroupOutcome outcome = outcome_of(core, train(core, trainer));
    core.telemetry.finish(outcome.code);
    process.last_update = core.job.record.step + (core.stops.phase() == Phase::kUpdating ? 1 : 0);
    return outcome;
  } catch (const std::exception& error) {
    const bool goes_on = process.membership && is_loss(error);
    goes_on ? log.warn("{}", error.what()) : log.error("{}", error.what());
    if (!goes_on && !process.regrouped()) end_job(process, exit_code_of(error));
    if (!process.regrouped())
      process.note_exit_code(exit_code_of(error));  // the lease may end next
    return {goes_on               ? Cause::kLoss
            : process.regrouped() ? Cause::kSetUpFailed
                                  : Cause::kEnd,
            exit_code_of(error)};
  }
}

}  // namespace limber
