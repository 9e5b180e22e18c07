// How a StepEngine opens and closes a pass over its data, and where a restart resumes it.

#include "engine/job_core.hpp"
#include "engine/step_engine.hpp"
#include "state/initial_states.hpp"

namespace limber {

bool StepEngine::open_pass() {
  core_.stops.check_alive();
  if (core_.stops.phase() == Phase::kUpdating && core_.marks.frozen()) {
    throw UsageError(fmt::format(
        "loader \"{}\" cannot go on, since an exception has left the update of step {} half done; "
        "let it end the trainer, or call step.commit() before the code that may throw",
        name_, core_.stops.current_step()));
  }
  if (core_.stops.phase() != Phase::kBetweenSteps) {
    throw UsageError(fmt::format("loader \"{}\" began a step inside another training step", name_));
  }
  // A custom loader may go on to the next epoch without having called end_pass.
  if (pass_place_ != core_.position.place()) {
    if (state_.dataset_size) refuse_inside_another_pass();
    pass_point_ = core_.position.next_pass(name_);
    pass_replayed_ = !core_.position.begin_pass(name_);
    pass_place_ = core_.position.place();
    core_.participants.note_busy(name_);
    core_.participants.enter_loop();
    if (!pass_replayed_) {
      core_.replay.end();
      judge_initial_states(core_.job, core_.states);
    } else if (core_.position.cut_short()) {
      core_.marks.freeze(Marks::Source::kSaved);
    } else if (core_.replay.reach(end_of_pass())) {
      mark_end_of_pass();
    }
    core_.timer.end_interval(Clock::now());
  }
  return !pass_replayed_;
}

ResumePoint StepEngine::end_of_pass() const {
  return {pass_point_.section, "the end of " + pass_point_.event};
}

void StepEngine::mark_end_of_pass() {
  core_.position.in_loop() ? core_.marks.set(end_of_pass())
                           : core_.marks.set_at_rest(end_of_pass());
}

// After a restart the outer pass goes on in its middle, and the inner ones could not be told apart.
void StepEngine::refuse_inside_another_pass() const {
  core_.participants.for_each_busy_loader([this](std::int64_t /*id*/, const StepEngine& other) {
    if (other.pass_place_ != core_.position.place()) return;
    throw UsageError(fmt::format("loader \"{}\" began a pass before that of loader \"{}\" ended",
                                 name_, other.name_));
  });
}

void StepEngine::abandon_pass(bool by_exception) {
  abandon_step(by_exception);
  if (!std::exchange(pass_place_, std::nullopt) || core_.stops.interrupted_with()) return;
  if (by_exception) {
    core_.position.suspend_pass(name_);
    return;
  }
  core_.position.end_pass(name_, /*by_trainer=*/true);
  core_.marks.reach(end_of_pass());
  if (!core_.position.in_loop()) core_.checkpointer.save_alone();
  mark_end_of_pass();
}

void StepEngine::end_pass() {
  // A rerun whose restored cursor is at the end has no reason to call begin_step.
  if (!std::exchange(ended_by_itself_, false) && !pass_place_ && core_.replay.pending() &&
      core_.replay.target().event.ends_with(core_.position.next_pass(name_).event)) {
    open_pass();
  }
  close_pass(/*by_trainer=*/true);
}

void StepEngine::close_pass(bool by_trainer) {
  if (stage_ == Stage::kBegun) core_.telemetry.abandon_step(false);
  enter(Stage::kIdle);
  if (!std::exchange(pass_place_, std::nullopt) || pass_replayed_) return;
  core_.position.end_pass(name_, by_trainer);
  if (core_.stops.phase() != Phase::kBetweenSteps) return;
  const bool cut_short = core_.position.cut_short();
  const ResumePoint point = cut_short ? pass_point_ : end_of_pass();
  core_.marks.reach(point);
  core_.stops.settle();
  core_.stops.act_at(point);
  if (cut_short || !core_.position.in_loop()) core_.stops.save_at(point, "the save after a pass");
  // The rest of the epoch's body then runs early, and must not count if the limit is raised.
  cut_short ? core_.marks.freeze(Marks::Source::kSaved) : mark_end_of_pass();
}

}  // namespace limber
