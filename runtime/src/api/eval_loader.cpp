#include "limber/runtime/eval_loader.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cereal/types/map.hpp>
#include <map>
#include <ranges>
#include <sstream>

#include "engine/batch_fetcher.hpp"
#include "engine/job_core.hpp"
#include "engine/loader_setup.hpp"
#include "state/initial_states.hpp"

namespace limber {
namespace {

using Totals = std::map<std::string, double, std::less<>>;

std::string encode(Totals totals) {
  std::ostringstream out;
  detail::save_state(totals, out);
  return out.str();
}

Totals decode(std::string_view bytes) {
  Totals totals;
  std::istringstream in{std::string(bytes)};
  detail::load_state(totals, in);
  return totals;
}

// A rank without samples has none of the names.
void merge(std::string& total, std::string_view part) {
  Totals sums = decode(total);
  for (const auto& [name, value] : decode(part)) sums[name] += value;
  total = encode(std::move(sums));
}

class Evaluation final : public detail::EvaluationLoop {
 public:
  Evaluation(JobCore& core, std::string name, const detail::AnyDataset& dataset,
             const EvalOptions& options)
      : core_(core),
        name_(std::move(name)),
        size_(dataset.size()),
        local_batch_size_(options.local_batch_size),
        fetcher_(dataset, options.prefetch_threads, core.telemetry.tracer()) {}

  [[nodiscard]] const detail::Fetched& fetched() const override { return fetcher_.fetched(); }
  [[nodiscard]] std::int64_t size() const override { return size_; }

  bool enter() override {
    judge_initial_states(core_.job, core_.states);
    core_.timer.set_disturbed(true);
    timed_.emplace(core_.telemetry, Activity::kEvaluation, "evaluation: " + name_);
    const Range share = even_share(size_, core_.job.plane.size(), core_.job.plane.rank());
    position_ = share.offset;
    end_ = share.offset + share.size;
    totals_.clear();
    complete_ = false;
    core_.participants.for_each_companion([](StepCompanion& each) { each.begin_evaluation(); });
    fetcher_.follow({.seed = derive_seed(core_.job.record.seed, name_), .first_size = size_});
    return advance();
  }

  bool advance() override {
    core_.stops.between_batches();
    if (position_ == end_) {
      finish();
      return false;
    }
    tickets_.clear();
    for (std::int64_t at = position_; at < end_ && tickets_.size() < fetcher_.lookahead();
         at += local_batch_size_) {
      tickets_.push_back({at, std::min(local_batch_size_, end_ - at), at});
    }
    position_ += tickets_.front().size;
    fetcher_.take(tickets_);
    return true;
  }

  void abandon(bool /*by_exception*/) noexcept override {
    fetcher_.end_pass();
    timed_.reset();
  }

  void add(std::string_view name, double value) override {
    const auto found = totals_.find(name);
    (found != totals_.end() ? found->second : totals_[std::string(name)]) += value;
  }

  [[nodiscard]] double total(std::string_view name) const override {
    if (!complete_) {
      throw UsageError(
          fmt::format("loader \"{}\" has no totals until its loop has run to the end", name_));
    }
    const auto found = totals_.find(name);
    if (found == totals_.end()) {
      throw UsageError(fmt::format("loader \"{}\" has no total \"{}\"; it has: {}", name_, name,
                                   fmt::join(std::views::keys(totals_), ", ")));
    }
    return found->second;
  }

 private:
  void finish() {
    core_.stops.after_evaluation();
    const auto sum = core_.job.plane.start(Lane::kCalls, fmt::format("the totals of \"{}\"", name_),
                                           encode(totals_), merge);
    totals_ = decode(core_.job.plane.wait(*sum));
    core_.participants.for_each_companion([](StepCompanion& each) { each.end_evaluation(); });
    complete_ = true;
    timed_.reset();
  }

  JobCore& core_;
  std::string name_;
  std::int64_t size_;
  std::int64_t local_batch_size_;
  BatchFetcher fetcher_;
  std::vector<BatchFetcher::Ticket> tickets_;
  std::int64_t position_ = 0;
  std::int64_t end_ = 0;
  Totals totals_;
  bool complete_ = false;
  std::optional<Telemetry::Interlude> timed_;
};

}  // namespace

std::unique_ptr<detail::EvaluationLoop> detail::EvaluationLoop::create(Job& job,
                                                                       const std::string& name,
                                                                       const AnyDataset& dataset,
                                                                       const EvalOptions& options) {
  JobCore& core = core_of(job);
  core.stops.check_alive();
  set_up_evaluation(core.job, name, options, dataset.size());
  return std::make_unique<Evaluation>(core, name, dataset, options);
}

}  // namespace limber
