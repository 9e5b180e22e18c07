#include "limber/runtime/data_loader.hpp"

#include "engine/batch_fetcher.hpp"
#include "engine/job_core.hpp"
#include "engine/loader_setup.hpp"
#include "engine/step_engine.hpp"
#include "limber/base/internal/check.hpp"

namespace limber {
namespace {

// A step's global batch is the next range of the loader's orders, so the position is one integer.
class DatasetPass final : public detail::TrainingLoop {
 public:
  DatasetPass(JobCore& core, const std::string& name, const detail::AnyDataset& dataset,
              const LoaderOptions& options)
      : core_(core),
        engine_(StepEngine::create(core, name, options, dataset.size())),
        state_(core.job.record.loaders.at(name)),
        read_size_(options.size_may_grow ? dataset.size : nullptr),
        fetcher_(dataset, options.prefetch_threads, core.telemetry.tracer()) {}

  StepEngine& engine() override { return *engine_; }
  [[nodiscard]] const detail::Fetched& fetched() const override { return fetcher_.fetched(); }
  [[nodiscard]] std::int64_t size() const override { return *state_.dataset_size; }
  [[nodiscard]] std::int64_t batch_size() const override { return state_.batch_size; }

  bool enter() override {
    const bool is_new_work = engine_->open_pass();
    try {
      if (is_new_work) adopt_steps_per_epoch();
      if (is_new_work && read_size_ && core_.position.wants_step()) check_size(0);
      following_ = false;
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
    if (read_size_) check_size(*wanted);
    if (!std::exchange(following_, true)) follow_orders();
    engine_->plan_step(*wanted);
    fetch();
    return true;
  }

  // Not at set-up, where a loader of an earlier phase may meet the record of a later one.
  void adopt_steps_per_epoch() {
    require(state_.steps_per_epoch || !state_.order || state_.position == 0,
            fmt::format("loader \"{}\": steps_per_epoch", engine_->name()), "unset",
            "stay set until the pass has ended");
    state_.order = state_.steps_per_epoch ? std::optional(current_order()) : std::nullopt;
  }

  [[nodiscard]] OrderRecord current_order() const {
    if (state_.order) return *state_.order;
    return {core_.position.pass_seed(engine_->name()), 0, size(), state_.position};
  }

  // Where an order begins, and before a launch's first step. Never twice in a step, since one rank
  // alone may come back to it after an exception.
  void check_size(std::int64_t samples) {
    const OrderRecord order = current_order();
    const bool begins = order.position == 0 || order.position + samples > order.size;
    if (checked_at_ && (!begins || checked_at_ == core_.job.record.step)) return;
    fetcher_.end_pass();  // size() may look for new files, which no fetch should meet
    const std::int64_t now = agree_on_grown_size(core_.job, engine_->name(), state_, read_size_());
    checked_at_ = core_.job.record.step;
    if (now == size() || (!state_.order && state_.position > 0)) return;
    state_.grow_to(now);
    following_ = false;  // the prefetchers took the next order to be of the old size
  }

  void follow_orders() {
    const OrderRecord order = current_order();
    fetcher_.follow({order.seed, state_.shuffle, order.number, order.size, size()});
    pass_offset_ = order.position - state_.position;
  }

  // Takes this micro-batch, and asks for those that the plan says will follow.
  void fetch() {
    const std::int64_t end = *state_.pass_size();
    std::int64_t position = state_.position;
    std::int64_t steps_done = core_.job.record.step;
    StepLayout layout = engine_->layout();
    tickets_.clear();
    for (std::int64_t micro = engine_->micro_number(); tickets_.size() < fetcher_.lookahead();
         ++micro) {
      if (micro == layout.micro_batches()) {
        position += layout.split.batch_size;
        if (position == end) break;
        layout = engine_->planner().layout(++steps_done, end - position);
        micro = 0;
      }
      const Range range = layout.micro_batch(micro).range;
      tickets_.push_back(
          {pass_offset_ + position + range.offset, range.size, turn_ + std::ssize(tickets_)});
    }
    ++turn_;
    fetcher_.take(tickets_);
    engine_->note_data_ready(fetcher_.prefetch_seconds());
  }

  JobCore& core_;
  std::shared_ptr<StepEngine> engine_;
  LoaderRecord& state_;
  std::function<std::int64_t()> read_size_;  // with size_may_grow
  std::optional<std::int64_t> checked_at_;   // the steps done when it was last called
  BatchFetcher fetcher_;
  bool following_ = false;        // whether it has the orders as they now are
  std::int64_t pass_offset_ = 0;  // in those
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
