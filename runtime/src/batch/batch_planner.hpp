#pragma once

#include <memory>
#include <optional>
#include <string>

#include "batch/batch_controller.hpp"
#include "batch/memory_guard.hpp"
#include "batch/replica_balancer.hpp"
#include "common/job_context.hpp"
#include "common/step_layout.hpp"
#include "limber/runtime/internal/job_record.hpp"
#include "limber/runtime/loader_options.hpp"

namespace limber {

/// A loader's batch size and how each step is cut up, the same on every rank.
class BatchPlanner {
 public:
  /// Collective. `state` holds the options, and the batch size in use before a restart.
  BatchPlanner(const JobContext& job, const MemoryGuard& memory_guard, KnownSpeeds& speeds,
               std::string name, const LoaderOptions& options, LoaderRecord& state);

  [[nodiscard]] Split current() const { return current_.split; }
  [[nodiscard]] bool balances() const { return balances_; }
  /// False on rank 0 while shares are about to change, so a step's time is not the batch size's.
  [[nodiscard]] bool settled() const;

  /// The step after `steps_done`, as far as is known now, when it can have at most `available`
  /// samples.
  [[nodiscard]] StepLayout layout(std::int64_t steps_done, std::int64_t available) const;
  /// The steps from one estimate of the gradient noise to the next.
  [[nodiscard]] std::int64_t noise_interval() const;
  /// For a halved step in which the trainer has thrown.
  void explain_halving(const StepLayout& layout) const;

  /// On rank 0, a change that the controller or the balancer wants.
  std::optional<Plan> take_proposal();
  /// Whether one can come without a further step.
  [[nodiscard]] bool may_propose() const { return controller_ && controller_->is_thinking(); }
  /// On every rank at the same step: the change takes effect a few steps on.
  void announce(Plan plan);
  /// Before each step. Returns whether the plan has just changed.
  bool apply_announced();
  /// After each step, with the seconds since the one before unless it was cold, short or disturbed.
  void observe(std::optional<double> seconds, Clock::time_point now);
  /// On rank 0, one step's times in rank order.
  void observe_replicas(std::span<const ReplicaTime> times);

 private:
  Split choose_first(std::optional<std::int64_t> cap);
  [[nodiscard]] BatchLimits limits_now() const;
  [[nodiscard]] std::int64_t least_to_halve() const;
  [[nodiscard]] Plan plan_for(Split split) const;
  void log_decision(const Decision& decision) const;
  void log_move(const Rebalancing& move);
  [[nodiscard]] std::int64_t halving_interval(std::int64_t steps_done) const;

  const JobContext& job_;
  std::string name_;
  LoaderRecord& state_;
  bool adaptive_;
  bool needs_noise_;
  bool balances_;
  std::optional<std::int64_t> cap_;  // on rank 0, of an adaptive batch
  Plan current_;
  bool proposed_ = false;  // and not yet in effect
  std::optional<Plan> announced_;
  std::int64_t announced_for_ = 0;
  std::unique_ptr<BatchController> controller_;
  std::optional<ReplicaBalancer> balancer_;
  Clock::time_point created_ = Clock::now();
  double moves_logged_ = 0;
};

}  // namespace limber
