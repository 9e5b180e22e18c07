#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "batch/batch_planner.hpp"
#include "limber/collective/internal/reducer.hpp"
#include "limber/runtime/gradients.hpp"
#include "limber/runtime/internal/adapter.hpp"
#include "telemetry/share_timer.hpp"

namespace limber {

struct JobCore;

/// Takes one loader through its passes, steps and micro-batches. StepDriver is its public face.
///
/// A step is begin_step(), plan_step(), then for each micro-batch reduce() and advance().
class StepEngine {
 public:
  /// Collective.
  static std::shared_ptr<StepEngine> create(JobCore& core, const std::string& name,
                                            const LoaderOptions& options,
                                            std::optional<std::int64_t> dataset_size);
  StepEngine(JobCore& core, const std::string& name, const LoaderOptions& options,
             LoaderRecord& state);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] const LoaderRecord& state() const { return state_; }
  [[nodiscard]] BatchPlanner& planner() { return planner_; }
  [[nodiscard]] bool busy() const { return pass_place_ || planner_.may_propose(); }

  /// Opens a pass unless one is open. False if it ended before a restart.
  bool open_pass();
  /// Collective. The batch size wanted, or nothing if the pass is over, which ends it.
  std::optional<std::int64_t> begin_step();
  /// Moves to the first micro-batch.
  void plan_step(std::int64_t samples);
  /// The micro-batch's data has arrived, having kept all prefetchers busy for so long, if any.
  void note_data_ready(std::optional<double> prefetch_seconds = {});
  /// Moves to the next micro-batch, or commits the step and returns false.
  bool advance();
  /// Collective.
  void end_pass();

  /// The loop over micro-batches was left early. Neither of these communicates.
  void abandon_step(bool by_exception);
  void abandon_pass(bool by_exception);

  // The micro-batch, as Step shows it.
  [[nodiscard]] std::int64_t step_number() const { return step_number_; }
  [[nodiscard]] const StepLayout& layout() const { return layout_; }
  [[nodiscard]] std::int64_t micro_number() const { return micro_number_; }
  [[nodiscard]] const StepLayout::MicroBatch& micro_batch() const { return micro_batch_; }
  [[nodiscard]] bool is_last() const { return micro_number_ + 1 == layout_.micro_batches(); }
  [[nodiscard]] std::uint64_t seed() const;
  /// The same on all ranks.
  [[nodiscard]] std::uint64_t update_seed() const;
  [[nodiscard]] double weight() const { return weight_; }
  [[nodiscard]] double gain() const;
  [[nodiscard]] UpdateScaling scaling() const;
  void set_weight(double weight);
  void add_scalar(std::string_view name, double value);
  bool reduce(std::span<Gradients* const> gradients);
  void commit();

 private:
  enum class Stage { kIdle, kBegun, kComputing, kReduced, kUpdating, kCommitted, kRolledBack };

  void enter(Stage stage);
  void refuse_inside_another_pass() const;
  [[nodiscard]] ResumePoint end_of_pass() const;
  void mark_end_of_pass();
  void close_pass(bool by_trainer);
  void require_equal_counts();
  void start_timing(Clock::time_point now);
  void begin_micro_batch();
  void check_gradients(std::span<Gradients* const> gradients);
  bool conclude(const Reduction& reduction);
  [[nodiscard]] double scale() const;
  void end_timing(StepKind kind, Clock::time_point now);
  double take_waits();

  JobCore& core_;
  std::string name_;
  std::int64_t id_ = 0;
  ScalingRule scaling_;
  LoaderRecord& state_;
  BatchPlanner planner_;
  std::uint64_t seed_;

  std::optional<std::pair<int, int>> pass_place_;  // the open pass's section and epoch
  ResumePoint pass_point_;
  bool pass_replayed_ = false;
  bool ended_by_itself_ = false;  // in begin_step, so the end_pass that follows has nothing to do
  bool warmed_up_ = false;

  Stage stage_ = Stage::kIdle;
  std::int64_t step_number_ = 0;
  double progress_before_ = 0;
  StepLayout layout_;
  std::int64_t micro_number_ = 0;
  StepLayout::MicroBatch micro_batch_;
  double weight_ = 0;
  std::vector<Gradients*> reduced_;  // by the step's first micro-batch
  Reduction reduction_;
  bool updates_ = false;
  NoiseRecord noise_;  // with this step's estimate, which counts once the step commits
  Clock::time_point step_began_;
  Clock::time_point micro_began_;
  Clock::time_point reduced_at_;
  MicroBatchTime host_time_;
  std::optional<double> prefetch_seconds_;
  Clock::duration waited_{};  // the control plane's, as last taken
  double compute_waits_ = 0;
};

}  // namespace limber
