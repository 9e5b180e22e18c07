#include "engine/epoch_loop.hpp"

namespace limber {

detail::LoopRange<const int> EpochLoop::toward(ProgramPosition::Goal goal) {
  goal_ = goal;
  return {*this, epoch_};
}

bool EpochLoop::enter() {
  stops_.check_alive();
  position_.open_loop(goal_);
  return next_epoch();
}

bool EpochLoop::advance() {
  stops_.check_alive();
  position_.require_progress();
  position_.end_epoch();
  return next_epoch();
}

bool EpochLoop::next_epoch() {
  if (position_.has_epoch()) stops_.between_loops();  // which may decide to finish
  if (!position_.has_epoch()) {
    position_.close_loop(false);
    checkpointer_.save("the save after the last epoch");
    return false;
  }
  position_.begin_epoch();
  epoch_ = record_.epoch;
  return true;
}

// The last moment at which the trainer's objects are known to be alive.
void EpochLoop::abandon(bool by_exception) noexcept {
  stops_.defer_failure([&] {
    if (!position_.in_loop()) return;
    if (by_exception || stops_.interrupted_with()) {
      position_.suspend_loop();
      return;
    }
    position_.end_epoch();
    position_.close_loop(true);
    checkpointer_.save_alone();
  });
}

}  // namespace limber
