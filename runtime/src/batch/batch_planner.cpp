#include "batch/batch_planner.hpp"

#include <fmt/ranges.h>

#include "batch/noise.hpp"
#include "common/agreement.hpp"
#include "limber/runtime/internal/planning.hpp"

namespace limber {
namespace {

// Lets the prefetchers finish what they have begun.
constexpr std::int64_t kNoticeSteps = 2;
// The log tells of new shares that gain this much: the first few, and then one a minute.
constexpr double kMinLoggedGain = 0.05;
constexpr double kFirstLoggedMoves = 8;
constexpr double kSecondsPerLoggedMove = 60;

}  // namespace

BatchPlanner::BatchPlanner(const JobContext& job, const MemoryGuard& memory_guard,
                           KnownSpeeds& speeds, std::string name, const LoaderOptions& options,
                           LoaderRecord& state)
    : job_(job),
      name_(std::move(name)),
      state_(state),
      adaptive_(options.max_batch_size.value_or(0) > options.batch_size),
      needs_noise_(adaptive_ || state.initial_batch_size > state.reference_batch_size),
      balances_(options.balance_replicas && job.plane.size() > 1) {
  const std::string first = on_rank_0(job.plane, "the choice of a batch size", [&] {
    std::optional<std::int64_t> cap = options.max_local_batch_size;
    state_.memory_cap = memory_guard.cap(name_);
    if (const auto learnt = state_.memory_cap; learnt && *learnt < cap.value_or(*learnt + 1)) {
      cap = learnt;
      job.log.info("loader \"{}\" keeps its local batch at most {}, having run out of memory",
                   name_, *cap);
    }
    if (balances_) balancer_.emplace(job.plane.size(), cap, speeds);
    const Plan plan = plan_for(choose_first(cap));
    return detail::to_bytes(plan.split) + detail::to_bytes(plan.shares);
  });
  current_ = {detail::from_bytes<Split>(first),
              detail::from_bytes<Shares>(first.substr(sizeof(Split)))};
  if (balancer_) balancer_->begin(current_, job.record.step);
  if (!adaptive_ || state_.batch_size == 0) state_.batch_size = current().batch_size;
  if (needs_noise_ && job.plane.size() * current().micro_batches == 1 &&
      options.max_batch_size.value_or(options.batch_size) < least_to_halve()) {
    job.log.warn(
        "loader \"{}\" cannot measure the gradient noise in so small a batch on one replica, so "
        "its gain is not kept up to date",
        name_);
  }
}

Split BatchPlanner::choose_first(std::optional<std::int64_t> cap) {
  const int replicas = job_.plane.size();
  if (!adaptive_) return split_under(state_.initial_batch_size, replicas, cap);

  cap_ = cap;
  const BatchLimits limits = limits_now();
  const std::int64_t size =
      std::clamp(state_.batch_size, limits.min_batch_size, limits.max_batch_size);
  controller_ = std::make_unique<BatchController>(Allocation{job_.plane.num_nodes(), replicas},
                                                  limits, job_.record, state_, job_.log);
  current_.split = split_under(size, replicas, cap);
  const std::optional<Decision> decision = controller_->decide_now(current());
  if (decision) log_decision(*decision);
  return decision ? decision->split : current();
}

BatchLimits BatchPlanner::limits_now() const {
  BatchLimits limits = recorded_limits(state_);
  // No replica should be padded in every step, and a lone one must be able to halve a step.
  const int replicas = job_.plane.size();
  const std::int64_t least = replicas > 1 ? replicas : least_to_halve();
  limits.min_batch_size = std::clamp(least, limits.min_batch_size, limits.max_batch_size);
  limits.max_local_batch_size = cap_;
  return limits;
}

// Batch norm refuses a lone sample, so no half is one, unless the trainer was tuned on such
// batches.
std::int64_t BatchPlanner::least_to_halve() const {
  return state_.reference_batch_size == 1 ? 2 : 4;
}

Plan BatchPlanner::plan_for(Split split) const {
  return {split, balancer_ ? balancer_->shares_for(split) : Shares()};
}

bool BatchPlanner::settled() const {
  return !balancer_ || balancer_->settled();
}

StepLayout BatchPlanner::layout(std::int64_t steps_done, std::int64_t available) const {
  const int replicas = job_.plane.size();
  const Plan& plan = announced_ && steps_done >= announced_for_ ? *announced_ : current_;
  const bool is_short = available < plan.split.batch_size;
  Split split =
      is_short ? split_under(available, replicas, plan.split.local_bsz(replicas)) : plan.split;

  // An odd period, so that alternating updates all get their turn.
  const std::int64_t interval = halving_interval(steps_done);
  const bool halved = needs_noise_ && replicas * split.micro_batches == 1 &&
                      split.batch_size >= least_to_halve() &&
                      steps_done % (interval + 1) == interval;
  if (halved) split.micro_batches = 2;
  const bool padded = split.batch_size < replicas * split.micro_batches;
  StepLayout layout{split, job_.plane.rank(), replicas, split == plan.split && !padded, {}, halved};
  if (plan.shares.empty()) return layout;
  is_short ? layout.take_shares(shortened_shares(plan, available))
           : layout.take_shares(plan.shares);
  return layout;
}

std::int64_t BatchPlanner::halving_interval(std::int64_t steps_done) const {
  return whole_steps_per_halving(adaptive_ ? NoiseUse::kAdaptation : NoiseUse::kGain, steps_done);
}

void BatchPlanner::explain_halving(const StepLayout& layout) const {
  job_.log.warn(
      "loader \"{}\" had split this step of {} samples in two, to measure the gradient noise that "
      "its gain needs; if the trainer takes one shape only, keep the batch fixed, and either at "
      "reference_batch_size or at a multiple of max_local_batch_size",
      name_, layout.split.batch_size);
}

std::int64_t BatchPlanner::noise_interval() const {
  return job_.plane.size() * current().micro_batches > 1 ? 1
                                                         : halving_interval(job_.record.step) + 1;
}

// One at a time, since each is made for the plan in effect.
std::optional<Plan> BatchPlanner::take_proposal() {
  if (proposed_) return std::nullopt;
  if (const auto decision = controller_ ? controller_->take_decision() : std::nullopt) {
    log_decision(*decision);
    proposed_ = true;
    return plan_for(decision->split);
  }
  const std::optional<Rebalancing> move = balancer_ ? balancer_->take_move() : std::nullopt;
  if (!move) return std::nullopt;
  log_move(*move);
  proposed_ = true;
  return Plan{current(), move->shares};
}

void BatchPlanner::log_move(const Rebalancing& move) {
  const double allowed = kFirstLoggedMoves + seconds_since(created_) / kSecondsPerLoggedMove;
  if (move.predicted_gain < kMinLoggedGain || moves_logged_ + 1 > allowed) return;
  ++moves_logged_;
  const auto text = [this](const Shares& shares) {
    std::vector<std::int64_t> samples;
    for (const Share& share : shares.empty() ? even_shares(current(), job_.plane.size()) : shares) {
      samples.push_back(share.samples);
    }
    return fmt::format("{}", fmt::join(samples, "+"));
  };
  job_.log.info("step {}: shares of \"{}\" {} -> {}; predicted gain {:+.0f}%", job_.record.step,
                name_, text(current_.shares), text(move.shares), 100 * move.predicted_gain);
}

void BatchPlanner::log_decision(const Decision& decision) const {
  const Split split = decision.split;
  const int replicas = job_.plane.size();
  const double sqr = state_.grad_sqr();
  job_.log.info(
      "step {}: batch size of \"{}\" {} -> {} ({} replica{} x {} micro-batch{} of {}), {}; "
      "predicted gain {:+.0f}%, noise scale {:.0f}",
      job_.record.step, name_, current().batch_size, split.batch_size, replicas,
      replicas == 1 ? "" : "s", split.micro_batches, split.micro_batches == 1 ? "" : "es",
      split.local_bsz(replicas), decision.reason, 100 * decision.predicted_gain,
      static_cast<double>(state_.reference_batch_size) * state_.grad_var() / sqr);
}

void BatchPlanner::announce(Plan plan) {
  announced_ = std::move(plan);
  announced_for_ = job_.record.step + kNoticeSteps;
}

bool BatchPlanner::apply_announced() {
  const bool due = announced_ && job_.record.step >= announced_for_;
  if (due) {
    current_ = *std::exchange(announced_, std::nullopt);
    proposed_ = false;
    if (balancer_) balancer_->begin(current_, job_.record.step);
  }
  state_.batch_size = current().batch_size;
  return due;
}

void BatchPlanner::observe(std::optional<double> seconds, Clock::time_point now) {
  if (!controller_) return;
  controller_->set_limits(limits_now());  // the dataset may have grown
  controller_->observe(current(), seconds, now);
}

void BatchPlanner::observe_replicas(std::span<const ReplicaTime> times) {
  if (balancer_) balancer_->observe(times);
}

}  // namespace limber
