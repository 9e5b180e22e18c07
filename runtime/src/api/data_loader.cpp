#include "limber/runtime/data_loader.hpp"

#include "engine/batch_fetcher.hpp"
#include "engine/job_core.hpp"
#include "engine/step_engine.hpp"

namespace limber {
namespace {

// A step's global batch is the next range of the pass's order, so the position is one integer.
class DatasetPass final : public detail::TrainingLoop {
 public:
  DatasetPass(JobCore& core, const std::string& name, const detail::AnyDataset& dataset,
              const LoaderOptions& options)
      : core_(core),
        driver_(Driver::create(core, name, options, dataset.size)),
        feeder_(dataset, options.prefetch_threads, core.telemetry.tracer()) {}

  Driver& driver() override { return *driver_; }
  [[nodiscard]] const detail::Fetched& fetched() const override { return feeder_.fetched(); }
  [[nodiscard]] std::int64_t size() const override { return *driver_->state().dataset_size; }
  [[nodiscard]] std::int64_t batch_size() const override { return driver_->state().batch_size; }

  bool enter() override {
    driver_->open_pass();
    try {
      feeder_.begin_pass(core_.course.pass_seed(driver_->name()), driver_->state().shuffle);
      return next_step();
    } catch (...) {
      abandon(true);  // there is no iterator yet to do it
      throw;
    }
  }

  bool advance() override {
    if (!driver_->advance()) return next_step();
    fetch();
    return true;
  }

  void abandon(bool by_exception) noexcept override {
    core_.defer_failure([&] {
      feeder_.end_pass();
      driver_->abandon_pass(by_exception);
    });
  }

 private:
  bool next_step() {
    const std::optional<std::int64_t> wanted = driver_->begin_step();
    if (!wanted) {
      feeder_.end_pass();
      return false;
    }
    driver_->plan_step(std::min(*wanted, size() - driver_->state().position));
    fetch();
    return true;
  }

  // Takes this micro-batch, and asks for those that the plan says will follow.
  void fetch() {
    std::int64_t position = driver_->state().position;
    std::int64_t steps_done = core_.record.step;
    StepLayout layout = driver_->layout();
    tickets_.clear();
    for (std::int64_t micro = driver_->micro_number(); tickets_.size() < feeder_.lookahead();
         ++micro) {
      if (micro == layout.split.micro_batches) {
        position += layout.split.batch_size;
        if (position == size()) break;
        layout = driver_->planner().layout(++steps_done, size() - position);
        micro = 0;
      }
      const Range range = layout.micro_batch(micro).range;
      tickets_.push_back({position + range.offset, range.size, turn_ + std::ssize(tickets_)});
    }
    ++turn_;
    feeder_.take(tickets_);
    driver_->note_data_ready();
  }

  JobCore& core_;
  std::shared_ptr<Driver> driver_;
  Feeder feeder_;
  std::vector<Feeder::Ticket> tickets_;
  std::int64_t turn_ = 0;
};

}  // namespace

std::unique_ptr<detail::TrainingLoop> detail::TrainingLoop::create(Job& job,
                                                                   const std::string& name,
                                                                   const AnyDataset& dataset,
                                                                   const LoaderOptions& options) {
  return std::make_unique<DatasetPass>(core_of(job), name, dataset, options);
}

}  // namespace limber
