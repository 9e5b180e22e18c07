#include "limber/runtime/step.hpp"

#include "engine/step_engine.hpp"
#include "limber/base/error.hpp"

namespace limber {

std::int64_t Step::number() const {
  return engine_->step_number();
}

std::int64_t Step::batch_size() const {
  return engine_->layout().split.batch_size;
}

std::int64_t Step::offset() const {
  return engine_->micro_batch().range.offset;
}

std::int64_t Step::size() const {
  return engine_->micro_batch().range.size;
}

bool Step::is_padding() const {
  return engine_->micro_batch().padding;
}

bool Step::is_last() const {
  return engine_->is_last();
}

std::uint64_t Step::seed() const {
  return engine_->seed();
}

void Step::set_weight(double weight) {
  engine_->set_weight(weight);
}

void Step::scalar(std::string_view name, double value) {
  engine_->add_scalar(name, value);
}

bool Step::reduce(std::span<Gradients* const> gradients) {
  return engine_->reduce(gradients);
}

double Step::lr_factor() const {
  return engine_->scaling().lr_factor;
}

double Step::gain() const {
  return engine_->gain();
}

void Step::commit() {
  if (!engine_->state().dataset_size) {
    throw UsageError(
        "step.commit is not for a StepDriver, since the job could save before the cursor has "
        "moved; evaluate after the loop over micro-batches");
  }
  engine_->commit();
}

}  // namespace limber
