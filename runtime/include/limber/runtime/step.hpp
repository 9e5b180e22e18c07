#pragma once

#include <array>
#include <concepts>
#include <cstdint>
#include <span>
#include <string_view>

#include "limber/runtime/gradients.hpp"

namespace limber {

class StepEngine;

/// One micro-batch of an optimizer step. Valid until its loop advances.
class Step {
 public:
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  /// The optimizer step that this belongs to. The job's first is 1.
  [[nodiscard]] std::int64_t number() const;
  /// The samples in the whole optimizer step, on all ranks.
  [[nodiscard]] std::int64_t batch_size() const;
  /// This micro-batch is samples [offset, offset + size) of those. It is never empty.
  [[nodiscard]] std::int64_t offset() const;
  [[nodiscard]] std::int64_t size() const;
  /// No sample was left for this rank, so it repeats one. Its gradient is ignored.
  [[nodiscard]] bool is_padding() const;
  /// Whether this is the step's last micro-batch, whose reduce() communicates.
  [[nodiscard]] bool is_last() const;
  /// For dropout and the like. Differs between micro-batches, and is the same after a restart.
  [[nodiscard]] std::uint64_t seed() const;

  /// Weighs this micro-batch by something other than its samples, such as its tokens. Its gradient
  /// is then that of the mean loss over those. Call it before the backward pass.
  void set_weight(double weight);

  /// Adds to a curve, as job.scalar does. `value` is this micro-batch's mean, such as its loss, and
  /// the curve shows the mean over the global batch, weighed as the gradient is. It never waits.
  void scalar(std::string_view name, double value);

  /// Collective; exactly one call for each micro-batch, with every Gradients that the step updates.
  /// True means that they now hold the global batch's mean, complete and finite: update the model.
  template <std::same_as<Gradients>... More>
  [[nodiscard]] bool reduce(Gradients& gradients, More&... more) {
    return reduce(std::array{&gradients, &more...});
  }
  [[nodiscard]] bool reduce(std::span<Gradients* const> gradients);

  /// What to multiply the learning rate by.
  [[nodiscard]] double lr_factor() const;
  /// The steps at the reference batch size that this one is worth.
  [[nodiscard]] double gain() const;

  /// Says that the update is done, which advancing the loop otherwise does. Call it before
  /// evaluating inside the loop, so that the job can stop or save meanwhile. Not for a StepDriver.
  void commit();

 protected:
  explicit Step(StepEngine& engine) : engine_(&engine) {}

 private:
  friend class StepDriver;
  StepEngine* engine_;
};

}  // namespace limber
