#include "engine/epoch_loop.hpp"

#include "engine/job_core.hpp"

namespace limber {

detail::LoopRange<const int> EpochLoop::toward(ProgramPosition::Goal goal) {
  goal_ = goal;
  return {*this, epoch_};
}

bool EpochLoop::enter() {
  core_.check_alive();
  core_.position.open_loop(goal_);
  return next_epoch();
}

bool EpochLoop::advance() {
  core_.check_alive();
  core_.position.require_progress();
  core_.position.end_epoch();
  return next_epoch();
}

bool EpochLoop::next_epoch() {
  if (core_.position.has_epoch()) core_.between_loops();  // which may decide to finish
  if (!core_.position.has_epoch()) {
    core_.position.close_loop(false);
    core_.checkpointer.save("the save after the last epoch");
    return false;
  }
  core_.position.begin_epoch();
  epoch_ = core_.record.epoch;
  return true;
}

// The last moment at which the trainer's objects are known to be alive.
void EpochLoop::abandon(bool by_exception) noexcept {
  core_.defer_failure([&] {
    if (!core_.position.in_loop()) return;
    if (by_exception || core_.interrupted_with) {
      core_.position.suspend_loop();
      return;
    }
    core_.position.end_epoch();
    core_.position.close_loop(true);
    core_.checkpointer.save_alone();
  });
}

}  // namespace limber
