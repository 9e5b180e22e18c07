#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "limber/runtime/job.hpp"
#include "limber/runtime/loader_options.hpp"
#include "limber/runtime/step.hpp"

namespace limber {

/// What makes a loader elastic: it polls for stops, plans and adapts the batch, times the step,
/// reduces and commits. A custom loader adds only the data, and a tracked cursor:
///
///     while (const auto wanted = driver.begin_step()) {
///       const auto records = stream.read(cursor, *wanted);  // the same on every rank
///       if (records.empty()) break;
///       for (auto& step : driver.micro_batches(records.size())) { ... }
///       cursor += records.size();
///     }
///     driver.end_pass();
class StepDriver {
 public:
  /// Collective. The name identifies the driver in checkpoints.
  StepDriver(Job& job, const std::string& name, const LoaderOptions& options);
  StepDriver(StepDriver&&) noexcept = default;
  StepDriver& operator=(StepDriver&&) noexcept = default;

  /// Collective. The job may save or stop here, so the cursor must be up to date. Returns the
  /// global batch size wanted, or nothing if the job is finishing, steps_per_epoch has ended the
  /// pass, or it ended before a restart.
  [[nodiscard]] std::optional<std::int64_t> begin_step();

  /// This rank's micro-batches of a step of `samples`, from 1 up to the size wanted. The step
  /// commits when the loop runs out; move the cursor after that.
  detail::LoopRange<Step> micro_batches(std::int64_t samples);

  /// Collective. Ends the pass over the data; the job may save or stop here too.
  void end_pass();

  /// The global batch size now in use.
  [[nodiscard]] std::int64_t batch_size() const;

 private:
  struct Impl;
  std::shared_ptr<Impl> impl_;
};

}  // namespace limber
