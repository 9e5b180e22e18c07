#include "limber/runtime/step_driver.hpp"

#include "engine/job_core.hpp"
#include "engine/step_engine.hpp"

namespace limber {

// The loop over one step's micro-batches.
struct StepDriver::Impl final : detail::Loop {
  Impl(JobCore& core, const std::string& name, const LoaderOptions& options)
      : stops(core.stops),
        engine(StepEngine::create(core, name, options, std::nullopt)),
        step(*engine) {}

  bool enter() override {
    engine->plan_step(samples);
    engine->note_data_ready();
    return true;
  }

  bool advance() override {
    if (!engine->advance()) return false;
    engine->note_data_ready();
    return true;
  }

  void abandon(bool by_exception) noexcept override {
    stops.defer_failure([&] { engine->abandon_step(by_exception); });
  }

  StopPoints& stops;
  std::shared_ptr<StepEngine> engine;
  Step step;
  std::int64_t samples = 0;
};

StepDriver::StepDriver(Job& job, const std::string& name, const LoaderOptions& options)
    : impl_(std::make_shared<Impl>(core_of(job), name, options)) {}

std::optional<std::int64_t> StepDriver::begin_step() {
  return impl_->engine->begin_step();
}

detail::LoopRange<Step> StepDriver::micro_batches(std::int64_t samples) {
  impl_->samples = samples;
  return {*impl_, impl_->step};
}

void StepDriver::end_pass() {
  impl_->engine->end_pass();
}

std::int64_t StepDriver::batch_size() const {
  return impl_->engine->state().batch_size;
}

}  // namespace limber
