#pragma once

#include "limber/runtime/loop.hpp"
#include "state/program_position.hpp"

namespace limber {

struct JobCore;

/// The loop behind job.epochs and job.effective_epochs.
class EpochLoop final : public detail::Loop {
 public:
  explicit EpochLoop(JobCore& core) : core_(core) {}

  detail::LoopRange<const int> toward(ProgramPosition::Goal goal);

  bool enter() override;
  bool advance() override;
  void abandon(bool by_exception) noexcept override;

 private:
  bool next_epoch();

  JobCore& core_;
  ProgramPosition::Goal goal_;
  int epoch_ = 0;
};

}  // namespace limber
