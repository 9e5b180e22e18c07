#pragma once

#include "engine/stop_points.hpp"
#include "limber/runtime/loop.hpp"
#include "state/program_position.hpp"

namespace limber {

/// The loop behind job.epochs and job.effective_epochs.
class EpochLoop final : public detail::Loop {
 public:
  EpochLoop(const JobRecord& record, ProgramPosition& position, StopPoints& stops,
            Checkpointer& checkpointer)
      : record_(record), position_(position), stops_(stops), checkpointer_(checkpointer) {}

  detail::LoopRange<const int> toward(ProgramPosition::Goal goal);

  bool enter() override;
  bool advance() override;
  void abandon(bool by_exception) noexcept override;

 private:
  bool next_epoch();

  const JobRecord& record_;
  ProgramPosition& position_;
  StopPoints& stops_;
  Checkpointer& checkpointer_;
  ProgramPosition::Goal goal_;
  int epoch_ = 0;
};

}  // namespace limber
