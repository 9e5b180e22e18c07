#pragma once

#include <atomic>
#include <exception>
#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "adaptdl/hints.hpp"
#include "batch/memory_guard.hpp"
#include "engine/epoch_loop.hpp"
#include "engine/step_companion.hpp"
#include "engine/vote_poller.hpp"
#include "limber/collective/internal/reducer.hpp"
#include "limber/runtime/gradients.hpp"
#include "limber/runtime/job.hpp"
#include "limber/runtime/settings.hpp"
#include "state/checkpointer.hpp"
#include "state/program_position.hpp"
#include "state/state_registry.hpp"
#include "telemetry/telemetry.hpp"

namespace limber {

class DeviceTimer;
class StepEngine;
class Gpu;

struct GradientsCore {
  std::unique_ptr<GradientBuffer> buffer;
  GradientOptions options;
  std::size_t size = 0;
};

/// What may be done with the trainer's state right now.
enum class Phase {
  kBetweenSteps,  ///< It can be saved.
  kComputing,     ///< It can be saved once rolled back.
  kUpdating,      ///< It may be half updated.
};

/// The parts of one rank of a job, and the points at which the job saves, stops or gives up.
/// The trainer's objects are referred to weakly, so that their destructors need not call back.
struct JobCore final : VotePoller::Voter {
  /// Collective. `launched` is when the wall-time limit starts counting.
  JobCore(Settings job_settings, const GroupOptions& launch, std::optional<Lease> lease,
          Logger logger, Clock::time_point launched);

  /// Collective; before each optimizer step.
  void between_steps();
  /// Before each batch of an evaluation.
  void between_batches();
  /// Collective; at the start or end of a loop.
  void between_loops();

  void request_checkpoint();
  /// Whether this rank has something to say that should not wait for the next stride.
  [[nodiscard]] bool has_urgent_vote() const;
  void note_step_time(double seconds);

  /// Undoes what a step that will not update has changed.
  void roll_back();

  template <class Action>
  void for_each_companion(const Action& action) {
    for (const auto& handle : companions) {
      if (const auto companion = handle.lock()) action(*companion);
    }
  }

  /// For an error that every rank meets at once: all exit with 1, and nothing is saved.
  [[noreturn]] void fail_together(const std::string& message);

  /// Throws if the job has been interrupted, even if the trainer swallowed the first Interrupt.
  void check_alive();

  /// For destructors: what `action` throws is thrown by the next check_alive().
  template <class Action>
  void defer_failure(const Action& action) noexcept {
    try {
      action();
    } catch (...) {
      late_failure_ = std::current_exception();
    }
  }

  Settings settings;
  std::filesystem::path directory;
  Logger log;
  Logger job_log;  ///< Silent except on rank 0: for what every rank would say.
  ControlPlane plane;
  JobRecord record;
  StateRegistry states{plane};
  Telemetry telemetry;
  Checkpointer checkpointer;
  Reducer reducer;
  std::shared_ptr<Gpu> gpu;                   ///< Null until the trainer asks for one.
  std::shared_ptr<DeviceTimer> device_timer;  ///< Null until there are Gradients on it.
  ProgramPosition position;
  StepProfiler profiler;
  MemoryGuard memory_guard;
  Hints hints;
  EpochLoop epoch_loop{*this};
  Job job{*this};

  std::vector<std::weak_ptr<GradientsCore>> gradients;
  std::vector<std::weak_ptr<StepCompanion>> companions;
  std::map<std::int64_t, std::weak_ptr<StepEngine>> engines;  ///< By id, from 1.
  Phase phase = Phase::kBetweenSteps;
  bool step_disturbed = false;  ///< Something ran inside the step that is not part of it.
  bool hurry = false;           ///< A rank raised its flag in the last reduction.
  std::atomic<bool> stop_requested = false;
  std::string finish_requested;
  std::optional<int> interrupted_with;  ///< Set once the job is interrupted.

 private:
  Vote cast() override;
  void obey(const Vote& result) override;
  void save_if_due();
  [[noreturn]] void stop();
  [[noreturn]] void survive(const GroupFailure& failure);
  [[noreturn]] void interrupt(int code);

  VotePoller poller_{plane, *this};
  std::exception_ptr late_failure_;
  Clock::time_point launched_;
  double longest_step_seconds_ = 0;
  std::optional<std::int64_t> checkpoint_requested_;  // at this step
};

JobCore& core_of(Job& job);
GradientsCore& core_of(Gradients& gradients);
/// Opens the GPU at the first call.
Gpu& gpu_of(JobCore& core);

int exit_code_for(const GroupFailure& failure);

}  // namespace limber
