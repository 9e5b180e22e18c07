#include "engine/stop_points.hpp"

#include <algorithm>
#include <thread>

#include "engine/step_engine.hpp"
#include "limber/runtime/run.hpp"

namespace limber {
namespace {

// How long a stop that has only an inexact save waits for the trainer's next step.
constexpr Seconds kPatienceForNextStep{10};
// Rank 0 shares its profile after this share of the launch's age.
constexpr double kProfileSpacingShare = 0.125;
constexpr double kMaxProfileSpacingSeconds = 10;
constexpr std::size_t kMaxSharedProfileBytes = std::size_t{4} << 20;

}  // namespace

StopPoints::StopPoints(Process& process, const JobContext& job, const StateRegistry& states,
                       Participants& participants, Marks& marks, Checkpointer& checkpointer,
                       StepTimer& timer, Telemetry& telemetry)
    : process_(process),
      job_(job),
      participants_(participants),
      marks_(marks),
      checkpointer_(checkpointer),
      timer_(timer),
      telemetry_(telemetry),
      time_limit_(process, job, states, checkpointer),
      divergence_(job, states) {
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

void StopPoints::between_steps(const ResumePoint& point) {
  check_alive();
  // Before a pass's first step, the last mark holds until every rank has come this far.
  if (marks_.source() == Marks::Source::kAfterStep) marks_.reach(point);
  in_evaluation_ = false;
  poller_.poll_in_step(job_.record.step, std::exchange(hurry_, false));
  act_at(point);
}

void StopPoints::between_batches() {
  check_alive();
  if (job_.plane.failed()) job_.plane.raise();
  if (phase_ != Phase::kBetweenSteps) return;
  checkpointer_.save_held();
  // In a pass, the trainer has run code of its own since the last exact point.
  if (marks_.source() == Marks::Source::kLive && !job_.record.resume_point.event.empty()) {
    marks_.leave_step();
  }
  if (!marks_.exact() && !inexact_since_) inexact_since_ = Clock::now();
  in_evaluation_ = true;
  poller_.poll_freely();
}

void StopPoints::after_evaluation() {
  check_alive();
  if (phase_ != Phase::kBetweenSteps) return;
  hurry_ = false;
  poller_.settle();
  if (stop_agreed_ || departure_agreed_) poller_.settle();  // rank 0 may only just have heard of it
  in_evaluation_ = false;
  if (marks_.source() != Marks::Source::kLive) save_if_due();
}

void StopPoints::settle() {
  check_alive();
  if (phase_ != Phase::kBetweenSteps) return;
  hurry_ = false;
  in_evaluation_ = false;
  poller_.settle();
}

void StopPoints::act_at(const ResumePoint& point) {
  if (phase_ != Phase::kBetweenSteps) return;
  marks_.reach(point);
  unwound_ = false;
  if (inexact_since_) time_limit_.note_gap(seconds_since(*std::exchange(inexact_since_, {})));
  if (stop_agreed_) stop();
  if (departure_agreed_ || admission_agreed_) leave(kGroupChanges);
  if (comparison_agreed_) compare_states();
  save_if_due();
}

void StopPoints::save_at(const ResumePoint& point, const std::string& tag) {
  if (phase_ != Phase::kBetweenSteps || marks_.frozen()) return;
  marks_.reach(point);
  compare_states();
  checkpointer_.save(tag);
  if (job_.plane.rank() == 0) process_.checkpoint_requested.reset();
}

void StopPoints::compare_states() {
  comparison_agreed_ = false;
  if (const std::string error = divergence_.compare(); !error.empty()) fail_together(error);
}

void StopPoints::save_if_due() {
  if (job_.plane.rank() == 0 && process_.checkpoint_requested &&
      checkpointer_.save_in_background()) {
    process_.checkpoint_requested.reset();
  }
  checkpointer_.save_if_due(Clock::now());
}

void StopPoints::request_checkpoint() {
  process_.checkpoint_requested = current_step();
  if (phase_ == Phase::kBetweenSteps && marks_.source() == Marks::Source::kCopy) save_if_due();
}

bool StopPoints::stop_wanted() const {
  return stop_signalled() || process_.stop_requested || stop_agreed_;
}

bool StopPoints::has_urgent_vote() const {
  return flag_raised_ || stop_wanted() || !process_.finish_requested.empty() ||
         (process_.checkpoint_requested && job_.plane.rank() != 0);
}

void StopPoints::set_hurry(bool hurry) {
  hurry_ = hurry;
  flag_raised_ = false;
}

// On rank 0, for a stop in an evaluation. Returns the exit code if the ranks should leave now.
std::optional<int> StopPoints::save_to_leave() {
  const bool after_step = marks_.source() == Marks::Source::kAfterStep;
  const bool exact = marks_.exact() || (!after_step && checkpointer_.is_durable());
  const bool must_leave = exact || !checkpointer_.enabled() || time_limit_.is_up() ||
                          (leave_at_ && Clock::now() >= *leave_at_);
  try {
    if (must_leave || (after_step && !leave_at_)) checkpointer_.save_alone();
  } catch (const Error& error) {
    job_.log.error("cannot save step {} before stopping: {}", job_.record.step, error.what());
    return exit_code::kFailed;
  }
  if (must_leave) return exit_code::kStopped;
  if (!leave_at_) {
    job_.log.info("the stop waits for {}", after_step
                                               ? "the next step, 10 s at most"
                                               : "the next epoch or pass, where it is exact");
    leave_at_ = after_step ? deadline_after(kPatienceForNextStep) : Clock::time_point::max();
  }
  return std::nullopt;
}

Vote StopPoints::cast() {
  time_limit_.check();
  Vote vote{.finish_reason = std::exchange(process_.finish_requested, {}),
            .times = timer_.take_share_times(),
            .scalars = telemetry_.step_scalars().take_committed()};
  vote.fields.stop = process_.stop_requested || stop_agreed_ ? 1 : 0;
  voted_to_leave_ = stop_signalled();
  vote.fields.signalled = voted_to_leave_ ? 1 : 0;
  if (job_.plane.rank() != 0) {
    vote.fields.checkpoint_step =
        std::exchange(process_.checkpoint_requested, std::nullopt).value_or(-1);
    return vote;
  }
  // Another change would have to wait for the last one's save, and stop the training meanwhile.
  if (process_.membership && !checkpointer_.saving_held()) {
    vote.fields.joiners = process_.membership->joiners();
  }
  const bool stops_all = stop_signalled() && (!process_.membership || job_.plane.size() == 1);
  if (in_evaluation_ && (vote.fields.stop != 0 || stops_all)) {
    vote.fields.leave = save_to_leave().value_or(0);
  } else if (in_evaluation_ && departure_agreed_ && marks_.exact()) {
    vote.fields.leave = kGroupChanges;
  }
  vote.fields.compare = divergence_.take_due(checkpointer_.last_saved_step()) ? 1 : 0;
  if (job_.plane.size() > 1 && checkpointer_.enabled() && Clock::now() >= profile_due_) {
    vote.profile = checkpointer_.encode_profile();
    if (vote.profile.size() > kMaxSharedProfileBytes) vote.profile.clear();
    profile_due_ = deadline_after(Seconds(std::min(
        kProfileSpacingShare * seconds_since(process_.launched), kMaxProfileSpacingSeconds)));
  }
  participants_.for_each_busy_loader([&vote](std::int64_t id, StepEngine& loader) {
    if (auto plan = vote.fields.loader_id == 0 ? loader.planner().take_proposal() : std::nullopt) {
      vote.fields.loader_id = id;
      vote.fields.split = plan->split;
      vote.shares = std::move(plan->shares);
    }
  });
  return vote;
}

void StopPoints::obey(const Vote& result) {
  const bool finishes = !result.finish_reason.empty() && !job_.record.finish_reason;
  if (finishes) {
    job_.record.finish_reason = result.finish_reason;
    job_.job_log.info("finishing at step {}: {}", job_.record.step, result.finish_reason);
  }
  if (const std::int64_t id = result.fields.loader_id; id != 0) {
    if (const auto loader = participants_.loader(id))
      loader->planner().announce({result.fields.split, result.shares});
  }
  if (job_.plane.rank() == 0) hand_out(result.times);
  telemetry_.add_batch_means(result.scalars);
  if (!result.profile.empty()) checkpointer_.keep_profile(result.profile);
  if (job_.plane.rank() == 0 && checkpointer_.last_saved_step() < result.fields.checkpoint_step) {
    process_.checkpoint_requested = result.fields.checkpoint_step;
  }
  stop_agreed_ = stop_agreed_ || result.fields.stop != 0;
  judge_comings_and_goings(result.fields);
  comparison_agreed_ = comparison_agreed_ || result.fields.compare != 0;
  if (result.fields.leave == 0) return;
  job_.plane.expect_departures();
  // Rank 0 had saved before it heard of the finish.
  if (finishes && result.fields.leave == exit_code::kStopped) stop();
  if (result.fields.leave != kGroupChanges) job_.plane.barrier("the end of a stop");
  leave(result.fields.leave);
}

// Only a step that every rank has timed says how they compare.
void StopPoints::hand_out(std::vector<ReplicaTime> times) {
  std::ranges::sort(times, {}, [](const auto& time) { return std::pair(time.step, time.rank); });
  for (auto first = times.begin(); first != times.end();) {
    const auto step =
        std::ranges::equal_range(first, times.end(), first->step, {}, &ReplicaTime::step);
    const auto loader = participants_.loader(first->loader_id);
    if (loader && std::ssize(step) == job_.plane.size()) loader->planner().observe_replicas(step);
    first = step.end();
  }
}

void StopPoints::judge_comings_and_goings(const Vote::Fields& agreed) {
  if (!process_.membership) {
    stop_agreed_ = stop_agreed_ || agreed.signalled > 0;
    return;
  }
  const ElasticRoster& roster = process_.membership->roster();
  const int staying = job_.plane.size() - agreed.signalled;
  leaving_ = voted_to_leave_;
  departure_agreed_ = agreed.signalled > 0;
  admission_agreed_ = agreed.joiners > 0 && staying < roster.max_replicas;
  const bool too_few = staying == 0 || staying + agreed.joiners < roster.min_replicas;
  stop_agreed_ = stop_agreed_ || (departure_agreed_ && too_few);
}

void StopPoints::regroup(int why) {
  try {
    checkpointer_.hold();
  } catch (const std::exception& error) {
    job_.log.error("cannot keep step {} in memory: {}", job_.record.step, error.what());
  }
  interrupt(why);
}

void StopPoints::stop() {
  job_.plane.expect_departures();
  try {
    checkpointer_.save("the save before a stop");
  } catch (const Error& error) {
    job_.log.error("cannot save step {} before stopping: {}", job_.record.step, error.what());
    interrupt(exit_code::kFailed);
  }
  leave(exit_code::kStopped);
}

void StopPoints::leave(int code) {
  if (code == kGroupChanges) {
    job_.plane.expect_departures();
    job_.plane.barrier("the end of a group");
    // Those who stay have this very state.
    if (leaving_ && marks_.source() == Marks::Source::kLive) marks_.freeze(Marks::Source::kNone);
    regroup(code);
  }
  if (code == exit_code::kStopped) {
    job_.job_log.info("stopped after step {}; {}", job_.record.step,
                      checkpointer_.enabled() ? "it is saved" : "nothing is saved");
  }
  interrupt(code);
}

void StopPoints::note_unwinding() noexcept {
  if (std::exchange(unwound_, true)) return;
  saved_while_unwinding_ = false;
  if (interrupted_with_ || !stop_wanted() || phase_ != Phase::kBetweenSteps) return;
  try {
    // A rank without a copy leaves it to the others, who hear of its failure next.
    const auto step =
        marks_.source() == Marks::Source::kNone ? std::nullopt : checkpointer_.rescue();
    if (step) job_.log.info("step {} is saved", *step);
    saved_while_unwinding_ = true;
  } catch (const std::exception& error) {
    job_.log.error("cannot save step {}: {}", job_.record.step, error.what());
  }
}

void StopPoints::explain_mismatch() {
  participants_.for_each_busy_loader([this](std::int64_t /*id*/, const StepEngine& loader) {
    const StepLayout& layout = loader.layout();
    if (layout.pieces() == layout.replicas * layout.micro_batches()) return;
    job_.log.error(
        "loader \"{}\": balance_replicas gives ranks different numbers of micro-batches, so call "
        "your own collectives once a step, as under if (step.is_last())",
        loader.name());
  });
}

void StopPoints::survive(const GroupFailure& failure) {
  if (interrupted_with_) throw Interrupt();
  // Ranks that disagree before they have caught up do so because one has just joined.
  const bool lost = failure.kind() == GroupFailure::Kind::kPeerLost;
  const bool goes_on = process_.membership && (lost || (process_.regrouped() && !caught_up()));
  if (!goes_on) job_.log.error("giving up after step {}: {}", job_.record.step, failure.what());
  if (failure.kind() == GroupFailure::Kind::kMismatch && phase_ == Phase::kComputing) {
    explain_mismatch();
  }
  if (phase_ == Phase::kUpdating) {
    job_.log.warn(
        "this rank cannot save, because its update may be half done; call step.commit() "
        "before collectives or evaluation inside the training loop");
    if (!goes_on) interrupt(exit_code_for(failure));
    marks_.freeze(Marks::Source::kNone);
  }
  if (goes_on) {
    if (phase_ == Phase::kComputing) participants_.roll_back();
    regroup(lost ? kGroupBroken : exit_code::kBadUsage);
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
