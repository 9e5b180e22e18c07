#include "engine/epoch_loop.hpp"

namespace limber {
namespace {

constexpr const char* kBetweenEpochs = "between epochs";
constexpr const char* kAfterLoop = "after a loop";

}  // namespace

detail::LoopRange<const int> EpochLoop::toward(ProgramPosition::Goal goal) {
  goal_ = goal;
  return {*this, epoch_};
}

bool EpochLoop::enter() {
  stops_.check_alive();
  participants_.enter_loop();
  if (position_.open_loop(goal_) && position_.has_epoch()) {
    // The other ranks may be waiting in the step that this one has left, so there is no vote.
    if (marks_.source() == Marks::Source::kLive && !replay_.pending()) {
      replay_.begin_again(job_.record.resume_point);
      marks_.leave_step();
    }
    return begin_epoch(/*at_its_start=*/false);
  }

  const bool arrived = replay_.reach(position_.point(kBetweenEpochs));
  if (position_.has_epoch()) stops_.settle();  // which may decide to finish
  if (position_.has_epoch()) {
    if (!job_.record.epoch_begun) replay_.end();
    return begin_epoch(arrived || !job_.record.epoch_begun);
  }
  position_.note_empty_loop();
  end_loop();
  return false;
}

bool EpochLoop::advance() {
  stops_.check_alive();
  position_.require_progress();
  // First, since an epoch has not ended while a rank may still fail in it.
  stops_.settle();
  replay_.end();
  position_.end_epoch();
  if (position_.has_epoch()) return begin_epoch(/*at_its_start=*/true);
  end_loop();
  return false;
}

bool EpochLoop::begin_epoch(bool at_its_start) {
  const ResumePoint point = position_.point(kBetweenEpochs);
  participants_.enter_loop();
  if (at_its_start) stops_.act_at(point);
  position_.begin_epoch();
  if (at_its_start) marks_.set(point);
  epoch_ = job_.record.epoch;
  return true;
}

void EpochLoop::end_loop() {
  const ResumePoint last = position_.point(kBetweenEpochs);
  const bool here =
      !replay_.pending() && !job_.record.epoch_begun && job_.record.section <= last.section;
  position_.close_loop(false);
  if (here) stops_.save_at(last, "the save after the last epoch");
  const ResumePoint after = position_.point(kAfterLoop);
  const bool arrived = replay_.reach(after);
  if (position_.cut_short()) marks_.freeze(Marks::Source::kSaved);
  if (here) marks_.set_at_rest(last);
  if (arrived && !job_.record.epoch_begun) marks_.set_at_rest(after);
}

// The last moment at which the trainer's objects are known to be alive.
void EpochLoop::abandon(bool by_exception) noexcept {
  stops_.defer_failure([&] {
    if (!position_.in_loop()) return;
    by_exception || stops_.interrupted_with() ? position_.suspend_loop() : leave_by_break();
  });
}

void EpochLoop::leave_by_break() {
  if (replay_.rerunning()) {
    job_.job_log.warn(
        "epoch {} was left by code that ran again after the restart, and saw the states of a later "
        "point; an unbroken run went on, so decide whether to break after the epoch's last pass",
        job_.record.epoch);
  }
  replay_.end();
  position_.end_epoch();
  position_.close_loop(true);
  const ResumePoint after = position_.point(kAfterLoop);
  marks_.reach(after);
  checkpointer_.save_alone();
  marks_.set_at_rest(after);
}

}  // namespace limber
