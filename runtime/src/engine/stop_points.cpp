#include "engine/stop_points.hpp"

#include <thread>

#include "engine/step_engine.hpp"
#include "limber/runtime/run.hpp"

namespace limber {
namespace {

// Left of the wall-time limit for leaving, on top of the steps and the save.
constexpr double kExitSeconds = 2;

}  // namespace

StopPoints::StopPoints(Process& process, const JobContext& job, Participants& participants,
                       Checkpointer& checkpointer)
    : process_(process), job_(job), participants_(participants), checkpointer_(checkpointer) {
  // A reduction on another thread hands the failure over, since only this one may save.
  job.plane.on_failure([this, trainer = std::this_thread::get_id()](const GroupFailure& failure) {
    if (std::this_thread::get_id() == trainer) survive(failure);
  });
}

std::int64_t StopPoints::current_step() const {
  return job_.record.step + (phase_ == Phase::kBetweenSteps ? 0 : 1);
}

void StopPoints::check_alive() const {
  if (interrupted_with_) throw Interrupt();
  if (late_failure_) std::rethrow_exception(late_failure_);
}

void StopPoints::between_steps() {
  check_alive();
  poller_.poll_in_step(job_.record.step, std::exchange(hurry_, false));
  save_if_due();
}

void StopPoints::between_batches() {
  check_alive();
  if (job_.plane.failed()) job_.plane.raise();
  if (phase_ != Phase::kBetweenSteps) return;
  poller_.poll_freely();
}

void StopPoints::between_loops() {
  check_alive();
  if (phase_ != Phase::kBetweenSteps) return;
  hurry_ = false;
  poller_.settle();
  save_if_due();
}

void StopPoints::save_if_due() {
  if (job_.plane.rank() == 0 && std::exchange(process_.checkpoint_requested, std::nullopt)) {
    checkpointer_.save_in_background();
  }
  checkpointer_.save_if_due(Clock::now());
}

void StopPoints::request_checkpoint() {
  process_.checkpoint_requested = current_step();
  if (phase_ == Phase::kBetweenSteps) save_if_due();
}

bool StopPoints::has_urgent_vote() const {
  return stop_signalled() || process_.stop_requested || !process_.finish_requested.empty() ||
         (process_.checkpoint_requested && job_.plane.rank() != 0);
}

void StopPoints::note_step_time(double seconds) {
  if (!job_.settings.limit.seconds) return;
  process_.longest_step_seconds = std::max(process_.longest_step_seconds, seconds);
}

Vote StopPoints::cast() {
  if (const auto limit = job_.settings.limit.seconds; limit && !process_.stop_requested) {
    // A stop takes up to two more steps, and a background save may have to end before its own.
    const double needed = std::min(kExitSeconds, *limit / 4) + 3 * process_.longest_step_seconds +
                          2 * checkpointer_.expected_save_time().count();
    if (seconds_since(process_.launched) + needed >= *limit) {
      job_.log.info("stopping in time for limit.seconds ({})", *limit);
      process_.stop_requested = true;
    }
  }
  Vote vote{.finish_reason = std::exchange(process_.finish_requested, {})};
  vote.fields.stop = stop_signalled() || process_.stop_requested ? 1 : 0;
  if (job_.plane.rank() != 0) {
    vote.fields.checkpoint_step =
        std::exchange(process_.checkpoint_requested, std::nullopt).value_or(-1);
    return vote;
  }
  participants_.for_each_busy_loader([&fields = vote.fields](std::int64_t id, StepEngine& loader) {
    if (const auto split =
            fields.loader_id == 0 ? loader.planner().take_proposal() : std::nullopt) {
      fields.loader_id = id;
      fields.split = *split;
    }
  });
  return vote;
}

void StopPoints::obey(const Vote& result) {
  if (!result.finish_reason.empty() && !job_.record.finish_reason) {
    job_.record.finish_reason = result.finish_reason;
    job_.job_log.info("finishing at step {}: {}", job_.record.step, result.finish_reason);
  }
  if (const auto loader = participants_.loader(result.fields.loader_id))
    loader->planner().announce(result.fields.split);
  if (result.fields.stop != 0) stop();
  checkpointer_.cover(result.fields.checkpoint_step);
}

void StopPoints::stop() {
  job_.plane.expect_departures();
  try {
    checkpointer_.save("the save before a stop");
  } catch (const Error& error) {
    job_.log.error("cannot save step {} before stopping: {}", job_.record.step, error.what());
    interrupt(exit_code::kFailed);
  }
  job_.job_log.info("stopped after step {}; {}", job_.record.step,
                    checkpointer_.enabled() ? "it is saved" : "nothing is saved");
  interrupt(exit_code::kStopped);
}

void StopPoints::survive(const GroupFailure& failure) {
  if (interrupted_with_) throw Interrupt();
  job_.log.error("giving up after step {}: {}", job_.record.step, failure.what());
  if (phase_ == Phase::kUpdating) {
    job_.log.warn(
        "this rank cannot save, because its update may be half done; call step.commit() "
        "before collectives or evaluation inside the training loop");
    interrupt(exit_code_for(failure));
  }
  try {
    if (phase_ == Phase::kComputing) participants_.roll_back();
    if (const auto step = checkpointer_.rescue()) job_.log.info("step {} is saved", *step);
  } catch (const std::exception& error) {
    job_.log.error("cannot save step {}: {}", job_.record.step, error.what());
    interrupt(exit_code::kFailed);
  }
  interrupt(exit_code_for(failure));
}

void StopPoints::fail_together(const std::string& message) {
  job_.plane.expect_departures();
  job_.log.error("{}", message);
  interrupt(exit_code::kFailed);
}

void StopPoints::interrupt(int code) {
  interrupted_with_ = code;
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
