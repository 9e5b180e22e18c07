#include "epoch_loop.hpp"

#include <algorithm>

#include "job_core.hpp"

namespace limber {
namespace {

// A state that is first tracked after the loop is new to a checkpoint that got no further.
void close_loop(JobCore& core, bool for_good) {
  core.course.close_loop(for_good);
  const int section = core.course.place().first;
  const bool trained = std::ranges::any_of(core.record.loaders, [](const auto& loader) {
    return loader.second.passes_done > 0 || loader.second.position > 0;
  });
  if (section > core.record.section || (section == core.record.section && !trained)) {
    core.states.note_caught_up();
  }
}

}  // namespace

detail::LoopRange<const int> EpochLoop::toward(Course::Goal goal) {
  goal_ = goal;
  return {*this, epoch_};
}

bool EpochLoop::enter() {
  core_.check_alive();
  core_.course.open_loop(goal_);
  return next_epoch();
}

bool EpochLoop::advance() {
  core_.check_alive();
  core_.course.end_epoch();
  return next_epoch();
}

bool EpochLoop::next_epoch() {
  if (core_.course.has_epoch()) core_.between_loops();  // which may decide to finish
  if (!core_.course.has_epoch()) {
    close_loop(core_, false);
    core_.checkpointer.save("the save after the last epoch");
    return false;
  }
  if (!core_.record.epoch_begun) core_.states.note_caught_up();
  core_.course.begin_epoch();
  epoch_ = core_.record.epoch;
  return true;
}

// The last moment at which the trainer's objects are known to be alive.
void EpochLoop::abandon(bool by_exception) noexcept {
  core_.defer_failure([&] {
    if (!core_.course.in_loop()) return;
    const bool ended = !by_exception && !core_.interrupted_with;
    if (ended) core_.course.end_epoch();
    close_loop(core_, ended);
    if (ended) core_.checkpointer.save_alone();
  });
}

}  // namespace limber
