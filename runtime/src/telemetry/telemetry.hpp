#pragma once

#include <cstdint>
#include <exception>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "common/job_context.hpp"
#include "limber/base/internal/time.hpp"
#include "limber/metrics/internal/activity.hpp"
#include "limber/metrics/trace_scope.hpp"
#include "telemetry/memory_snapshots.hpp"
#include "telemetry/status_feed.hpp"
#include "telemetry/step_scalars.hpp"
#include "telemetry/step_timer.hpp"

namespace limber {

/// All that a rank shows of its work: traces, memory snapshots, metrics, progress and stragglers.
/// The calls made in every step reuse the caller's timestamps, and allocate only while tracing or
/// when a point is due.
class Telemetry {
 public:
  /// Counts the time until its end as `activity`, and shows in traces.
  class Interlude {
   public:
    Interlude(Telemetry& telemetry, Activity activity, std::string_view name);
    Interlude(const Interlude&) = delete;
    Interlude& operator=(const Interlude&) = delete;
    ~Interlude();

   private:
    Telemetry& telemetry_;
    Activity activity_;
    Activity interrupted_;
    TraceScope scope_;
  };

  Telemetry(const JobContext& job, const StepTimer& timer, Clock::time_point launched);
  /// Gives pending output a few seconds to reach the disk.
  ~Telemetry();

  /// Once the checkpoint has been read.
  void start(OwnBuffers buffers, SharedStatus& status);
  void finish(int exit_code);
  /// The trainer has thrown `error`.
  void note_failure(const std::exception& error);

  /// Collective. The step starts by waiting for data. `balanced` if its loader balances replicas.
  void begin_step(Clock::time_point now, bool balanced);
  void enter(Activity part, Clock::time_point now);
  /// Whether end_step would use its fraction.
  [[nodiscard]] bool shows_progress(Clock::time_point now) const;
  /// Once the step is in the job's record.
  void end_step(const LoaderRecord& loader, double fraction_done, Clock::time_point now);
  /// `by_failure` if the trainer has thrown, rather than Limber to interrupt it.
  void abandon_step(bool by_failure);

  [[nodiscard]] detail::TraceSwitch& tracer();
  void add_scalar(std::string_view name, double value, std::int64_t step);
  [[nodiscard]] StepScalars& step_scalars() { return step_scalars_; }
  /// What all ranks have given to those.
  void add_batch_means(const BatchSums& sums);
  /// Snapshots ask `bytes` for as long as the result lives.
  std::shared_ptr<void> watch_memory(const std::string& name, std::function<std::uint64_t()> bytes);
  /// Before printing to the terminal.
  void clear_progress();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
  StepScalars step_scalars_;
};

}  // namespace limber
