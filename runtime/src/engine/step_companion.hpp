#pragma once

namespace limber {

class StepEngine;

/// Takes part in every training step of a job, whichever Gradients the step reduces. A framework's
/// adapter is one. All calls come on the training thread.
class StepCompanion {
 public:
  StepCompanion() = default;
  StepCompanion(const StepCompanion&) = delete;
  StepCompanion& operator=(const StepCompanion&) = delete;
  virtual ~StepCompanion() = default;

  /// The micro-batch's data has arrived, and the trainer is about to see it.
  virtual void begin_micro_batch(const StepEngine& engine) = 0;
  /// In every step.reduce, before anything is waited for.
  virtual void end_micro_batch(const StepEngine& engine) = 0;
  /// Collective; after the gradients' reduction. False skips the update, as not finite.
  virtual bool reduce(const StepEngine& engine) = 0;

  /// The step's reduction is complete and finite.
  virtual void accept_step() = 0;
  /// The step has failed, or is skipped or abandoned. It may not have begun a micro-batch.
  virtual void roll_back() = 0;
};

}  // namespace limber
