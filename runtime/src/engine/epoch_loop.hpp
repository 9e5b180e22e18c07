#pragma once

#include "engine/participants.hpp"
#include "engine/stop_points.hpp"
#include "limber/runtime/loop.hpp"
#include "state/program_position.hpp"
#include "state/replay.hpp"

namespace limber {

/// The loop behind job.epochs and job.effective_epochs.
class EpochLoop final : public detail::Loop {
 public:
  EpochLoop(const JobContext& job, ProgramPosition& position, Replay& replay, Marks& marks,
            Checkpointer& checkpointer, StopPoints& stops, const Participants& participants)
      : job_(job),
        position_(position),
        replay_(replay),
        marks_(marks),
        checkpointer_(checkpointer),
        stops_(stops),
        participants_(participants) {}

  detail::LoopRange<const int> toward(ProgramPosition::Goal goal);

  bool enter() override;
  bool advance() override;
  void abandon(bool by_exception) noexcept override;

 private:
  bool begin_epoch(bool at_its_start);
  void end_loop();
  void leave_by_break();

  const JobContext& job_;
  ProgramPosition& position_;
  Replay& replay_;
  Marks& marks_;
  Checkpointer& checkpointer_;
  StopPoints& stops_;
  const Participants& participants_;
  ProgramPosition::Goal goal_;
  int epoch_ = 0;
};

}  // namespace limber
