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
        engine_(StepEngine::create(core, name, options, dataset.size)),
        fetcher_(dataset, options.prefetch_threads, core.telemetry.tracer()) {}

  StepEngine& engine() override { return *engine_; }
  [[nodiscard]] const detail::Fetched& fetched() const override { return fetcher_.fetched(); }
  [[nodiscard]] std::int64_t size() const override { return *engine_->state().dataset_size; }
  [[nodiscard]] std::int64_t batch_size() const override { return engine_->state().batch_size; }

  bool enter() override {
    engine_->open_pass();
    try {
      fetcher_.begin_pass(core_.position.pass_seed(engine_->name()), engine_->state().shuffle);
      return next_step();
    } catch (...) {
      abandon(true);  // there is no iterator yet to do it
      throw;
    }
  }

  bool advance() override {
    if (!engine_->advance()) return next_step();
    fetch();
    return true;
  }

  void abandon(bool by_exception) noexcept override {
    core_.stops.defer_failure([&] {
      fetcher_.end_pass();
      engine_->abandon_pass(by_exception);
    });
  }

 private:
  bool next_step() {
    const std::optional<std::int64_t> wanted = engine_->begin_step();
    if (!wanted) {
      fetcher_.end_pass();
      return false;
    }
    engine_->plan_step(std::min(*wanted, size() - engine_->state().position));
    fetch();
    return true;
  }

  // Takes this micro-batch, and asks for those that the plan says will follow.
  void fetch() {
    std::int64_t position = engine_->state().position;
    std::int64_t steps_done = core_.job.record.step;
    StepLayout layout = engine_->layout();
    tickets_.clear();
    for (std::int64_t micro = engine_->micro_number(); tickets_.size() < fetcher_.lookahead();
         ++micro) {
      if (micro == layout.micro_batches()) {
        position += layout.split.batch_size;
        if (position == size()) break;
        layout = engine_->planner().layout(++steps_done, size() - position);
        micro = 0;
      }
      const Range range = layout.micro_batch(micro).range;
      tickets_.push_back({position + range.offset, range.size, turn_ + std::ssize(tickets_)});
    }
    ++turn_;
    fetcher_.take(tickets_);
    engine_->note_data_ready(fetcher_.prefetch_seconds());
  }

  JobCore& core_;
  std::shared_ptr<StepEngine> engine_;
  BatchFetcher fetcher_;
  std::vector<BatchFetcher::Ticket> tickets_;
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
