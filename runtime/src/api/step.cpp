#include "limber/runtime/step.hpp"

#include "engine/step_engine.hpp"
#include "limber/base/error.hpp"

namespace limber {

std::int64_t Step::number() const {
  return driver_->step_number();
}

std::int64_t Step::batch_size() const {
  return driver_->layout().split.batch_size;
}

std::int64_t Step::offset() const {
  return driver_->micro_batch().range.offset;
}

std::int64_t Step::size() const {
  return driver_->micro_batch().range.size;
}

bool Step::is_padding() const {
  return driver_->micro_batch().padding;
}

bool Step::is_last() const {
  return driver_->is_last();
}

std::uint64_t Step::seed() const {
  return driver_->seed();
}

void Step::set_weight(double weight) {
  driver_->set_weight(weight);
}

bool Step::reduce(std::span<Gradients* const> gradients) {
  return driver_->reduce(gradients);
}

double Step::lr_factor() const {
  return driver_->lr_factor();
}

double Step::gain() const {
  return driver_->gain();
}

void Step::commit() {
  if (!driver_->state().dataset_size) {
    throw UsageError(
        "step.commit is not for a StepDriver, since the job could save before the cursor has "
        "moved; evaluate after the loop over micro-batches");
  }
  driver_->commit();
}

}  // namespace limber
