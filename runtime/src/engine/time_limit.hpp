#pragma once

#include "common/job_context.hpp"
#include "engine/process.hpp"
#include "state/checkpointer.hpp"

namespace limber {

/// Says when a launch must stop to end within limit.seconds.
class TimeLimit {
 public:
  TimeLimit(Process& process, const JobContext& job, const StateRegistry& states,
            const Checkpointer& checkpointer)
      : process_(process), job_(job), states_(states), checkpointer_(checkpointer) {}

  /// The job could not have been saved exactly for this long, as in a step.
  void note_gap(double seconds);
  /// Requests a stop once a few more of the longest gap would be too many.
  void check();
  /// Whether there is only time left to save and leave.
  [[nodiscard]] bool is_up() const;

 private:
  [[nodiscard]] double spare_seconds() const;
  void estimate_save();

  Process& process_;
  const JobContext& job_;
  const StateRegistry& states_;
  const Checkpointer& checkpointer_;
  double save_seconds_ = 0;  // on rank 0
  std::optional<double> seconds_per_byte_;
  bool measured_after_step_ = false;
  Clock::time_point estimate_due_;
};

}  // namespace limber
