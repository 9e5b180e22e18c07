#pragma once

#include <memory>
#include <optional>
#include <string>

#include "batch/batch_controller.hpp"
#include "batch/memory_guard.hpp"
#include "common/job_context.hpp"
#include "common/step_layout.hpp"
#include "limber/runtime/internal/job_record.hpp"
#include "limber/runtime/loader_options.hpp"

namespace limber {

/// A loader's batch size and how each step is cut up, the same on every rank.
class BatchPlanner {
 public:
  /// Collective. `state` holds the options, and the batch size in use before a restart.
  BatchPlanner(const JobContext& job, const MemoryGuard& memory_guard, std::string name,
               const LoaderOptions& options, LoaderRecord& state);

  [[nodiscard]] Split current() const { return current_; }

  /// The plan for the step after `steps_done`, as far as it is known now.
  [[nodiscard]] Split planned(std::int64_t steps_done) const;
  /// That step, when it can have at most `available` samples.
  [[nodiscard]] StepLayout layout(std::int64_t steps_done, std::int64_t available) const;
  /// The steps from one estimate of the gradient noise to the next.
  [[nodiscard]] std::int64_t noise_interval() const;

  /// On rank 0, a change that the controller wants.
  std::optional<Split> take_proposal();
  /// Whether one can come without a further step.
  [[nodiscard]] bool may_propose() const { return controller_ && controller_->is_thinking(); }
  /// On every rank at the same step: the change takes effect a few steps on.
  void announce(Split split);
  /// Before each step. Returns whether the plan has just changed.
  bool apply_announced();
  /// After each step, with the seconds since the one before unless it was cold, short or disturbed.
  void observe(std::optional<double> seconds, Clock::time_point now);

 private:
  Split choose_first(std::optional<std::int64_t> cap);
  void log_decision(const Decision& decision) const;
  [[nodiscard]] std::int64_t halving_interval(std::int64_t steps_done) const;

  const JobContext& job_;
  std::string name_;
  LoaderRecord& state_;
  bool adaptive_;
  bool halve_steps_;
  Split current_;
  std::optional<Split> announced_;
  std::int64_t announced_for_ = 0;
  std::unique_ptr<BatchController> controller_;
};

}  // namespace limber
