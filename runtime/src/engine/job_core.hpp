#pragma once

#include <memory>
#include <optional>

#include "adaptdl/hints.hpp"
#include "batch/memory_guard.hpp"
#include "batch/replica_balancer.hpp"
#include "common/job_context.hpp"
#include "engine/epoch_loop.hpp"
#include "engine/once_runner.hpp"
#include "engine/participants.hpp"
#include "engine/process.hpp"
#include "engine/stop_points.hpp"
#include "limber/runtime/job.hpp"
#include "state/checkpointer.hpp"
#include "state/program_position.hpp"
#include "state/state_registry.hpp"
#include "telemetry/step_timer.hpp"
#include "telemetry/telemetry.hpp"

namespace limber {

/// Builds and owns the parts that live as long as the group. Only the public classes and the
/// StepEngine are given all of them.
struct JobCore {
 private:
  ControlPlane plane_;
  JobRecord record_;

 public:
  /// Collective.
  JobCore(Process& owner, const GroupOptions& launch, const Logger& log);

  /// The trainer's handle.
  Job make_job() { return Job(*this); }
  /// Opens the GPU at the first call.
  Gpu& gpu();
  /// Collective.
  std::shared_ptr<GradientsCore> allocate_gradients(std::size_t size,
                                                    const GradientOptions& options);

  Process& process;
  const JobContext job;
  StateRegistry states;
  StepTimer timer;
  Telemetry telemetry;
  Marks marks;
  Checkpointer checkpointer;
  const bool resumed;  ///< The parts after this one find the record restored.
  ProgramPosition position;
  Replay& replay;
  MemoryGuard memory_guard;
  KnownSpeeds known_speeds;
  Hints hints;

 private:
  Reducer reducer_;
  std::unique_ptr<GpuReducer> gpu_reducer_;  // from the first Gradients on the GPU

 public:
  Participants participants;
  StopPoints stops;
  EpochLoop epoch_loop;
  OnceRunner once;
  /// For handles of the trainer's, which may outlive the job.
  const std::shared_ptr<StopPoints> weak_stops{&stops, [](StopPoints* /*not_owned*/) {}};
};

JobCore& core_of(Job& job);

}  // namespace limber
