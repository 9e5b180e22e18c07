#include "engine/job_core.hpp"

#include <thread>

#include "common/agreement.hpp"
#include "common/signals.hpp"
#include "engine/step_engine.hpp"
#include "limber/runtime/run.hpp"

namespace limber {
namespace {

// Left of the wall-time limit for leaving, on top of the steps and the save.
constexpr double kExitSeconds = 2;

// Compared before the checkpoint is read, which ranks without a directory would not take part in.
std::filesystem::path agree_on_settings(ControlPlane& plane, const Settings& settings,
                                        const std::filesystem::path& directory) {
  require_same_on_all_ranks(
      plane, "the settings",
      {{"LIMBER_DIR", directory.empty() ? "unset" : "set"},
       {"seed", std::to_string(settings.seed)},
       {"limit.steps", text_of(settings.limit.steps)},
       {"limit.non_finite_steps", std::to_string(settings.limit.non_finite_steps)}});
  return directory;
}

}  // namespace

JobCore::JobCore(Settings job_settings, const GroupOptions& launch, std::optional<Lease> lease,
                 Logger logger, Clock::time_point launched)
    : settings(std::move(job_settings)),
      directory(launch.directory),
      log(std::move(logger)),
      job_log(launch.rank == 0 ? log : Logger()),
      plane(launch, log),
      telemetry(*this, launched),
      checkpointer(plane, agree_on_settings(plane, settings, directory), std::move(lease), settings,
                   log, record, states, telemetry),
      reducer(plane, settings.network.shared_memory, log),
      position(record, settings.limit.steps, job_log),
      profiler(record.profile, plane.num_nodes(), plane.size()),
      memory_guard(directory, plane.rank(), plane.roster().generation, log),
      launched_(launched) {
  // A reduction on another thread hands the failure over, since only this one may save.
  plane.on_failure([this, trainer = std::this_thread::get_id()](const GroupFailure& failure) {
    if (std::this_thread::get_id() == trainer) survive(failure);
  });
  if (!checkpointer.enabled()) job_log.warn("LIMBER_DIR is not set, so nothing will be saved");
  if (record.seed != settings.seed) {
    job_log.warn("seed is {}, but the job keeps the one it began with, {}", settings.seed,
                 record.seed);
  }
  job_log.info("{} step {}, epoch {}, on {} replica{} and {} node{}",
               checkpointer.resumed() ? "resuming after" : "starting at", record.step, record.epoch,
               plane.size(), plane.size() == 1 ? "" : "s", plane.num_nodes(),
               plane.num_nodes() == 1 ? "" : "s");
  telemetry.start();
}

void JobCore::check_alive() {
  if (interrupted_with) throw Interrupt();
  if (late_failure_) std::rethrow_exception(late_failure_);
}

void JobCore::between_steps() {
  check_alive();
  poller_.poll_in_step(record.step, std::exchange(hurry, false));
  save_if_due();
}

void JobCore::between_batches() {
  check_alive();
  if (plane.failed()) plane.raise();
  if (phase != Phase::kBetweenSteps) return;
  poller_.poll_freely();
}

void JobCore::between_loops() {
  check_alive();
  if (phase != Phase::kBetweenSteps) return;
  hurry = false;
  poller_.settle();
  save_if_due();
}

void JobCore::save_if_due() {
  if (plane.rank() == 0 && std::exchange(checkpoint_requested_, std::nullopt)) {
    checkpointer.save_in_background();
  }
  checkpointer.save_if_due(Clock::now());
}

void JobCore::request_checkpoint() {
  checkpoint_requested_ = record.step + (phase == Phase::kBetweenSteps ? 0 : 1);
  if (phase == Phase::kBetweenSteps) save_if_due();
}

bool JobCore::has_urgent_vote() const {
  return stop_signalled() || stop_requested || !finish_requested.empty() ||
         (checkpoint_requested_ && plane.rank() != 0);
}

void JobCore::note_step_time(double seconds) {
  if (!settings.limit.seconds) return;
  longest_step_seconds_ = std::max(longest_step_seconds_, seconds);
}

Vote JobCore::cast() {
  if (const auto limit = settings.limit.seconds; limit && !stop_requested) {
    // A stop takes up to two more steps, and a background save may have to end before its own.
    const double needed = std::min(kExitSeconds, *limit / 4) + 3 * longest_step_seconds_ +
                          2 * checkpointer.expected_save_time().count();
    if (seconds_since(launched_) + needed >= *limit) {
      log.info("stopping in time for limit.seconds ({})", *limit);
      stop_requested = true;
    }
  }
  Vote vote{.finish_reason = std::exchange(finish_requested, {})};
  vote.fields.stop = stop_signalled() || stop_requested ? 1 : 0;
  if (plane.rank() != 0) {
    vote.fields.checkpoint_step = std::exchange(checkpoint_requested_, std::nullopt).value_or(-1);
    return vote;
  }
  for (const auto& [id, handle] : engines) {
    const auto engine = handle.lock();
    if (const auto split = engine ? engine->planner().take_proposal() : std::nullopt) {
      vote.fields.loader_id = id;
      vote.fields.split = *split;
      break;
    }
  }
  return vote;
}

void JobCore::obey(const Vote& result) {
  if (!result.finish_reason.empty() && !record.finish_reason) {
    record.finish_reason = result.finish_reason;
    job_log.info("finishing at step {}: {}", record.step, result.finish_reason);
  }
  if (const auto handle = engines.find(result.fields.loader_id); handle != engines.end()) {
    if (const auto engine = handle->second.lock()) engine->planner().announce(result.fields.split);
  }
  if (result.fields.stop != 0) stop();
  checkpointer.cover(result.fields.checkpoint_step);
}

void JobCore::stop() {
  plane.expect_departures();
  try {
    checkpointer.save("the save before a stop");
  } catch (const Error& error) {
    log.error("cannot save step {} before stopping: {}", record.step, error.what());
    interrupt(exit_code::kFailed);
  }
  job_log.info("stopped after step {}; {}", record.step,
               checkpointer.enabled() ? "it is saved" : "nothing is saved");
  interrupt(exit_code::kStopped);
}

void JobCore::survive(const GroupFailure& failure) {
  if (interrupted_with) throw Interrupt();
  log.error("giving up after step {}: {}", record.step, failure.what());
  if (phase == Phase::kUpdating) {
    log.warn(
        "this rank cannot save, because its update may be half done; call step.commit() "
        "before collectives or evaluation inside the training loop");
    interrupt(exit_code_for(failure));
  }
  try {
    if (phase == Phase::kComputing) roll_back();
    if (const auto step = checkpointer.rescue()) log.info("step {} is saved", *step);
  } catch (const std::exception& error) {
    log.error("cannot save step {}: {}", record.step, error.what());
    interrupt(exit_code::kFailed);
  }
  interrupt(exit_code_for(failure));
}

void JobCore::roll_back() {
  states.roll_back();
  for_each_companion([](StepCompanion& companion) { companion.roll_back(); });
}

void JobCore::fail_together(const std::string& message) {
  plane.expect_departures();
  log.error("{}", message);
  interrupt(exit_code::kFailed);
}

void JobCore::interrupt(int code) {
  interrupted_with = code;
  throw Interrupt();
}

int exit_code_for(const GroupFailure& failure) {
  switch (failure.kind()) {
    case GroupFailure::Kind::kPeerLost:
      return exit_code::kRestart;
    case GroupFailure::Kind::kBadLaunch:
      return exit_code::kBadUsage;
    case GroupFailure::Kind::kCancelled:
      return exit_code::kStopped;
    default:
      return exit_code::kFailed;
  }
}

}  // namespace limber
