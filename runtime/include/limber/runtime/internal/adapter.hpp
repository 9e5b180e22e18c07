#pragma once

// All that a framework's adapter may use of the runtime, beside the public headers.

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "limber/collective/internal/control_plane.hpp"
#include "limber/collective/internal/reducer.hpp"

namespace limber {

class Gradients;
class Job;
struct JobCore;
class StepEngine;

/// What may be done with the trainer's state right now.
enum class Phase {
  kBetweenSteps,  ///< It can be saved.
  kComputing,     ///< It can be saved once rolled back.
  kUpdating,      ///< It may be half updated.
};

/// What the loader's ScalingRule asks of a step's update.
struct UpdateScaling {
  double lr_factor = 1;
  bool scales_moments = false;  ///< As `scaling::adam()` does.
  double gain = 1;
  double scale = 1;
};

/// Follows a loader's current micro-batch.
class StepView {
 public:
  explicit StepView(const StepEngine& engine) : engine_(&engine) {}

  [[nodiscard]] std::int64_t number() const;
  /// The step's micro-batches, over all ranks.
  [[nodiscard]] std::int64_t pieces() const;
  [[nodiscard]] bool is_first() const;
  [[nodiscard]] bool is_last() const;
  [[nodiscard]] double weight() const;
  [[nodiscard]] std::uint64_t seed() const;
  /// For what the step's update draws, which must be the same on all ranks.
  [[nodiscard]] std::uint64_t update_seed() const;
  [[nodiscard]] UpdateScaling scaling() const;

 private:
  const StepEngine* engine_;
};

/// Takes part in every training step of a job, whichever Gradients the step reduces. All
/// calls come on the training thread.
class StepCompanion {
 public:
  StepCompanion() = default;
  StepCompanion(const StepCompanion&) = delete;
  StepCompanion& operator=(const StepCompanion&) = delete;
  virtual ~StepCompanion() = default;

  /// A loop, an epoch or a pass begins. The first call ends the companion's set-up, whose changes
  /// to tracked state stay after a restart.
  virtual void enter_loop() {}
  /// Each rank is about to see its own share of an evaluation's data.
  virtual void begin_evaluation() {}
  /// Collective. Only if the evaluation has run to its end.
  virtual void end_evaluation() {}

  /// The micro-batch's data has arrived, and the trainer is about to see it.
  virtual void begin_micro_batch(StepView step) = 0;
  /// In every step.reduce, before anything is waited for.
  virtual void end_micro_batch(StepView step) = 0;
  /// Collective; after the gradients' reduction. False skips the update, as not finite.
  virtual bool reduce(StepView step) = 0;

  /// The step's reduction is complete and finite.
  virtual void accept_step() = 0;
  /// The step has failed, or is skipped or abandoned. It may not have begun a micro-batch.
  virtual void roll_back() = 0;
};

/// The job, as an adapter sees it.
class JobView {
 public:
  explicit JobView(Job& job);

  [[nodiscard]] ControlPlane& plane() const;
  [[nodiscard]] Phase phase() const;
  /// Silent except on rank 0.
  [[nodiscard]] const Logger& job_log() const;
  /// Whether the states come from an earlier group of this process, which the trainer's objects may
  /// have outlived.
  [[nodiscard]] bool regrouped() const;
  /// Whether the saved point is still ahead, so that code which ran before may run again.
  [[nodiscard]] bool before_saved_point() const;
  /// Whether a save now would leave out the rest of what the trainer does after a step.
  [[nodiscard]] bool after_step() const;
  /// The calls of job.once that are recorded as done.
  [[nodiscard]] std::size_t once_count() const;
  [[nodiscard]] bool checks_divergence() const;
  /// The flag for a reduction that starts before step.reduce.
  [[nodiscard]] bool has_urgent_vote() const;
  /// Throws if the job has been interrupted.
  void check_alive() const;
  /// Collective. Throws a UsageError on every rank, naming the first field whose value differs.
  void require_same_on_all_ranks(
      const std::string& what,
      const std::vector<std::pair<std::string, std::string>>& fields) const;
  /// It takes part for as long as the caller keeps it.
  void add(const std::shared_ptr<StepCompanion>& companion) const;

 private:
  JobCore* core_;
};

/// An adapter may put a wrapper in its place.
std::unique_ptr<GradientBuffer>& buffer_of(Gradients& gradients);

}  // namespace limber
