#pragma once

#include "limber/metrics/internal/activity.hpp"
#include "limber/metrics/internal/tracer.hpp"
#include "telemetry/scheduled_output.hpp"

namespace limber {

/// Opens and closes trace windows on schedule, and turns steps into spans and NVTX ranges.
///
/// A window stays open until the step after it begins, so it shows the checkpoint or evaluation
/// that follows its last step. Each part is filed under its own last step.
class TraceWindows {
 public:
  TraceWindows(const JobContext& job, Tracer& tracer);

  /// If not, the other calls may be left out.
  [[nodiscard]] bool enabled() const { return enabled_; }

  void begin_step(std::int64_t step, Clock::time_point now);
  void enter(Activity part, Clock::time_point now);
  void end_step(Clock::time_point now);
  void abandon_step();
  void finish(int exit_code);

 private:
  void write(Trace trace);
  void gate_profiler(bool open);

  const JobContext& job_;
  Tracer& tracer_;
  ScheduledOutput output_;
  bool enabled_;

  bool open_ = false;
  std::int64_t first_step_ = 0;  // of the open part
  std::int64_t last_step_ = 0;

  std::int64_t step_ = 0;  // 0 unless a step is being watched
  Clock::time_point step_began_;
  Activity part_ = Activity::kData;
  Clock::time_point part_began_;
};

}  // namespace limber
