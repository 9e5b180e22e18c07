#include "batch/batch_policy.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <set>

namespace limber {
namespace {

constexpr double kMinGain = 0.01;
// What a size must be able to gain to be tried, though the model does not favour it.
constexpr double kMinHope = 0.05;
constexpr std::int64_t kMaxGrowth = 2;
// The noise scale rises with the batch, as less noise lets the gradient settle. On Fashion-MNIST
// it goes with a power of 0 to 0.2.
constexpr double kNoiseResponse = 0.1;

// Local batches are 2^k or 3·2^k where the limits allow: kernels like them, and the profile then
// gathers many steps in few rows.
std::int64_t next_round_size(std::int64_t size) {
  return size +
         (std::has_single_bit(static_cast<std::uint64_t>(size)) ? divide_up(size, 2) : size / 3);
}

class Policy {
 public:
  Policy(const Situation& situation, const ThroughputModel& model)
      : now_(situation), model_(model), replicas_(situation.allocation.num_replicas) {
    std::int64_t largest = now_.current.local_bsz(replicas_);
    for (const auto& [key, row] : now_.profile) {
      largest = std::max(largest, key.local_bsz);
      const bool here = key.num_nodes == now_.allocation.num_nodes && key.num_replicas == replicas_;
      if (here && row.optim_count > 0) measured_.insert(key.local_bsz);
    }
    reach_ = now_.limits;
    reach_.max_batch_size = std::min(reach_.max_batch_size, kMaxGrowth * now_.current.batch_size);
    reach_.max_local_batch_size =
        std::min(reach_.max_local_batch_size.value_or(kMaxGrowth * largest), kMaxGrowth * largest);
  }

  [[nodiscard]] std::optional<Decision> decide() const {
    if (measured_.size() == 1) return explore_blindly();
    const Split best = best_within(now_.limits);
    const Split next = best_within(reach_);
    if (gain_of(best) >= kMinGain && gain_of(next) > 0) {
      return Decision{
          next,
          next == best ? "the best predicted" : fmt::format("on the way to {}", best.batch_size),
          gain_of(next)};
    }
    const std::optional<Decision> further = explore_the_edge();
    return further ? further : measure_again();
  }

 private:
  [[nodiscard]] double goodput_of(Split split) const {
    const double growth =
        static_cast<double>(split.batch_size) / static_cast<double>(now_.current.batch_size);
    const GradientNoise noise{now_.noise.sqr / std::pow(growth, kNoiseResponse), now_.noise.var};
    return evaluate_plan(model_, now_.allocation, split.batch_size,
                         static_cast<int>(split.micro_batches - 1),
                         now_.limits.reference_batch_size, noise)
        .goodput;
  }

  [[nodiscard]] double gain_of(Split split) const {
    return goodput_of(split) / goodput_of(now_.current) - 1;
  }

  [[nodiscard]] Split fitted_to(const BatchLimits& limits, std::int64_t batch_size) const {
    return split_under(std::clamp(batch_size, limits.min_batch_size, limits.max_batch_size),
                       replicas_, limits.max_local_batch_size);
  }

  // Only a cap is a reason to accumulate. On a busy machine the model can take waits for other
  // ranks for a cost that small micro-batches avoid.
  [[nodiscard]] Split best_within(const BatchLimits& limits) const {
    Split best = fitted_to(limits, limits.min_batch_size);
    const auto consider = [&](std::int64_t batch_size) {
      const Split split = fitted_to(limits, batch_size);
      if (goodput_of(split) > goodput_of(best)) best = split;
    };
    const std::int64_t whole = divide_up(limits.max_batch_size, replicas_);
    const std::int64_t cap = std::min(whole, limits.max_local_batch_size.value_or(whole));
    for (std::int64_t local = 1; local < cap; local = next_round_size(local)) {
      consider(local * replicas_);
    }
    consider(cap * replicas_);
    if (cap < whole) {
      const BatchPlan plan = best_plan(model_, now_.allocation, limits, now_.noise);
      const std::int64_t full_rounds = plan.batch_size / (cap * replicas_);
      for (const std::int64_t rounds : {full_rounds, full_rounds + 1})
        consider(rounds * cap * replicas_);
    }
    return best;
  }

  [[nodiscard]] Split doubled() const {
    return fitted_to(reach_, kMaxGrowth * now_.current.batch_size);
  }

  // The least and the most that a move can gain, with a step's time between all fixed and all per
  // sample.
  [[nodiscard]] std::pair<double, double> plausible_gains(Split split) const {
    const auto reference = static_cast<double>(now_.limits.reference_batch_size);
    const auto change_in = [&](auto measure) {
      return measure(now_.noise, static_cast<double>(split.batch_size) / reference) /
                 measure(now_.noise, static_cast<double>(now_.current.batch_size) / reference) -
             1;
    };
    return std::minmax({change_in(gain), change_in(efficiency)});
  }

  // One size cannot tell fixed costs from per-sample ones, so try another if it could be worth it.
  [[nodiscard]] std::optional<Decision> explore_blindly() const {
    const Split smaller = fitted_to(reach_, now_.current.batch_size / kMaxGrowth);
    for (const Split split : {doubled(), smaller}) {
      if (plausible_gains(split).second < kMinHope) continue;
      // With the local batch at its cap there is no second size to measure, and none is needed.
      if (!measured_.contains(split.local_bsz(replicas_))) {
        return Decision{split, "to measure a second size", gain_of(split)};
      }
      if (gain_of(split) >= kMinGain)
        return Decision{split, "predicted to be better", gain_of(split)};
    }
    return std::nullopt;
  }

  // Beyond the largest size measured, the model may be too gloomy by its own error bar.
  [[nodiscard]] std::optional<Decision> explore_the_edge() const {
    const Split larger = doubled();
    const std::int64_t local = larger.local_bsz(replicas_);
    if (measured_.empty() || local <= *measured_.rbegin()) return std::nullopt;
    const double optimism = model_.optim_step_time(now_.allocation, local) /
                            model_.optim_step_interval(now_.allocation, local).low;
    const double predicted = gain_of(larger);
    if (predicted < 0 || (1 + predicted) * optimism - 1 < kMinHope) return std::nullopt;
    return Decision{larger, "to measure a size that the model is unsure of", predicted};
  }

  // The neighbour that would gain the most, if it was timed in a slow moment.
  [[nodiscard]] std::optional<Decision> measure_again() const {
    std::optional<Decision> decision;
    double best_hope = kMinHope;
    for (const auto& [local, doubt] : now_.doubts) {
      const Split split = fitted_to(reach_, local * replicas_);
      if (split.local_bsz(replicas_) != local) continue;
      if (kMaxGrowth * split.batch_size < now_.current.batch_size) continue;
      const auto [least, most] = plausible_gains(split);
      const double hope = std::min((1 + std::max(gain_of(split), least)) * (1 + doubt) - 1, most);
      if (hope < best_hope) continue;
      best_hope = hope;
      decision = {split, "to measure it again, as its timing is in doubt", gain_of(split)};
    }
    return decision;
  }

  const Situation& now_;
  const ThroughputModel& model_;
  int replicas_;
  std::set<std::int64_t> measured_;  // local batches, at this allocation
  BatchLimits reach_;                // what one move may go to
};

}  // namespace

std::optional<Decision> decide(const Situation& situation, const ThroughputModel& model) {
  std::optional<Decision> decision = Policy(situation, model).decide();
  if (decision && decision->split == situation.current) return std::nullopt;
  return decision;
}

}  // namespace limber
