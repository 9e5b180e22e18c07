#include "limber/fit/goodput.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "limber/base/internal/check.hpp"
#include "validate.hpp"

namespace limber {
namespace {

constexpr std::int64_t kMaxMicroBatches = std::numeric_limits<int>::max();
constexpr std::int64_t kExhaustiveSizes = 256;
constexpr int kGridPoints = 48;
constexpr double kFinestSpacing = 1e-3;
constexpr double kTie = 1e-12;  // goodputs that differ by this share differ only by rounding

std::int64_t ceil_div(std::int64_t numerator, std::int64_t denominator) {
  return (numerator - 1) / denominator + 1;
}

void validate(std::optional<GradientNoise> noise) {
  if (!noise) return;
  require(std::isfinite(noise->sqr) && noise->sqr >= 0, "the gradient's sqr", noise->sqr,
          "be finite and at least 0");
  require(std::isfinite(noise->var) && noise->var >= 0, "the gradient's var", noise->var,
          "be finite and at least 0");
}

void validate(const BatchLimits& limits) {
  require(limits.reference_batch_size >= 1, "reference_batch_size", limits.reference_batch_size,
          "be at least 1");
  require(limits.min_batch_size >= 1, "min_batch_size", limits.min_batch_size, "be at least 1");
  require(limits.max_batch_size >= limits.min_batch_size, "max_batch_size", limits.max_batch_size,
          fmt::format("be at least min_batch_size ({})", limits.min_batch_size));
  const std::int64_t cap = limits.max_local_batch_size.value_or(1);
  require(cap >= 1, "max_local_batch_size", cap, "be at least 1");
}

struct StepTimes {
  double accum;
  double optim;
};

StepTimes step_times(const ThroughputModel& model, Allocation allocation, std::int64_t local_bsz) {
  return {model.accum_step_time(allocation, local_bsz),
          model.optim_step_time(allocation, local_bsz)};
}

BatchPlan with_rates(BatchPlan plan, StepTimes times, std::int64_t reference_batch_size,
                     std::optional<GradientNoise> noise) {
  const auto samples = static_cast<double>(plan.batch_size);
  plan.throughput = samples / (plan.accum_steps * times.accum + times.optim);
  plan.efficiency =
      noise ? efficiency(*noise, samples / static_cast<double>(reference_batch_size)) : 1;
  plan.goodput = plan.throughput * plan.efficiency;
  return plan;
}

// A step's time depends only on its local batch and its number of micro-batches, and its gain
// grows with the global batch. So each such pair is tried once, as full as the limits allow.
class PlanSearch {
 public:
  PlanSearch(const ThroughputModel& model, Allocation allocation, const BatchLimits& limits,
             std::optional<GradientNoise> noise)
      : model_(model),
        allocation_(allocation),
        limits_(limits),
        noise_(noise),
        least_share_(ceil_div(limits.min_batch_size, allocation.num_replicas)),
        most_share_(ceil_div(limits.max_batch_size, allocation.num_replicas)) {}

  BatchPlan run() {
    std::int64_t low = ceil_div(least_share_, kMaxMicroBatches);
    std::int64_t high = std::min(most_share_, limits_.max_local_batch_size.value_or(most_share_));
    require(low <= high, "max_local_batch_size", high,
            fmt::format("be at least {}, or a step has too many micro-batches", low));
    // Smaller pieces than these would fit in fewer micro-batches.
    if (only_over_cap()) low = std::max(low, std::min(least_share_, high / 2 + 1));
    for (std::int64_t widest = kExhaustiveSizes; high - low >= widest; widest = kGridPoints) {
      const double spacing = try_grid(low, high);
      const std::int64_t centre = std::clamp(best_.local_bsz, low, high);
      const auto reach = static_cast<std::int64_t>(std::min(
          std::ceil(static_cast<double>(centre) * spacing), static_cast<double>(high - low) / 2.5));
      low = centre - std::min(reach, centre - low);
      high = centre + std::min(reach, high - centre);
      if (spacing < kFinestSpacing) return best_;
    }
    for (std::int64_t below = high - low; below >= 0; --below) try_local_batch(high - below);
    return best_;
  }

 private:
  // Tries sizes spaced geometrically, and returns their relative spacing.
  double try_grid(std::int64_t low, std::int64_t high) {
    const double ratio =
        std::pow(static_cast<double>(high) / static_cast<double>(low), 1.0 / kGridPoints);
    auto point = static_cast<double>(low);
    std::int64_t previous = 0;
    for (int i = 0; i <= kGridPoints; ++i, point *= ratio) {
      const bool last = i == kGridPoints || point >= static_cast<double>(high);
      const std::int64_t size = last ? high : std::max(low, static_cast<std::int64_t>(point));
      if (size == previous) continue;
      previous = size;
      try_local_batch(size);
      // Goodput peaks where whole micro-batches just reach a limit.
      const std::int64_t at_least = ceil_div(least_share_, ceil_div(least_share_, size));
      const std::int64_t at_most = ceil_div(most_share_, ceil_div(most_share_, size));
      if (at_least != size) try_local_batch(at_least);
      if (at_most != size && at_most != at_least) try_local_batch(at_most);
    }
    return ratio - 1;
  }

  [[nodiscard]] bool only_over_cap() const {
    return limits_.accumulation == Accumulation::kOnlyOverCap;
  }

  // The most pieces of this size that hold more than one piece fewer would at the cap.
  [[nodiscard]] std::int64_t most_micro_batches(std::int64_t size) const {
    if (!only_over_cap()) return kMaxMicroBatches;
    const std::int64_t cap = limits_.max_local_batch_size.value_or(most_share_);
    const std::int64_t at_largest = ceil_div(most_share_, cap);
    return size >= cap ? at_largest : std::min(at_largest, (cap - 1) / (cap - size));
  }

  void try_local_batch(std::int64_t size) {
    std::int64_t fewest = ceil_div(least_share_, size);
    std::int64_t most = ceil_div(most_share_, size);
    if (ceil_div(most_share_, most) < size) --most;  // that many would make the pieces smaller
    most = std::min({most, kMaxMicroBatches, most_micro_batches(size)});
    if (fewest > most) return;

    // Gain is concave in the number of micro-batches and time is linear, so there is one peak.
    const StepTimes times = step_times(model_, allocation_, size);
    const auto rises_after = [&](std::int64_t count) {
      return plan(size, count + 1, times).goodput > plan(size, count, times).goodput * (1 + kTie);
    };
    if (fewest < most && !rises_after(fewest)) most = fewest;
    while (fewest < most) {
      const std::int64_t middle = fewest + (most - fewest) / 2;
      if (rises_after(middle)) {
        fewest = middle + 1;
      } else {
        most = middle;
      }
    }
    keep_if_better(plan(size, fewest, times));
  }

  [[nodiscard]] BatchPlan plan(std::int64_t size, std::int64_t micro_batches,
                               StepTimes times) const {
    std::int64_t share = 0;
    const bool overflows = __builtin_mul_overflow(size, micro_batches, &share);
    const std::int64_t batch_size = overflows || share >= most_share_
                                        ? limits_.max_batch_size
                                        : share * allocation_.num_replicas;
    return with_rates({batch_size, size, static_cast<int>(micro_batches - 1)}, times,
                      limits_.reference_batch_size, noise_);
  }

  void keep_if_better(const BatchPlan& plan) {
    const bool better = plan.goodput > best_.goodput * (1 + kTie);
    const bool equal = plan.goodput >= best_.goodput * (1 - kTie);
    const bool simpler = std::pair(plan.batch_size, plan.accum_steps) <
                         std::pair(best_.batch_size, best_.accum_steps);
    if (best_.batch_size == 0 || better || (equal && simpler)) best_ = plan;
  }

  const ThroughputModel& model_;
  Allocation allocation_;
  BatchLimits limits_;
  std::optional<GradientNoise> noise_;
  std::int64_t least_share_;  // one replica's samples at the smallest and the largest batch
  std::int64_t most_share_;
  BatchPlan best_;
};

}  // namespace

double gain(GradientNoise noise, double scale) {
  if (scale <= 1) return scale;
  const double largest = std::max(noise.sqr, noise.var);
  if (!(largest > 0)) return 1;
  const double sqr = noise.sqr / largest;  // so that no magnitude overflows or underflows
  const double var = noise.var / largest;
  return (var + sqr) / (var / scale + sqr);
}

double efficiency(GradientNoise noise, double scale) {
  return scale <= 1 ? 1 : gain(noise, scale) / scale;
}

BatchPlan evaluate_plan(const ThroughputModel& model, Allocation allocation,
                        std::int64_t batch_size, int accum_steps, std::int64_t reference_batch_size,
                        std::optional<GradientNoise> noise) {
  validate(allocation);
  validate(noise);
  require(batch_size >= 1, "batch_size", batch_size, "be at least 1");
  require(accum_steps >= 0, "accum_steps", accum_steps, "be at least 0");
  require(reference_batch_size >= 1, "reference_batch_size", reference_batch_size, "be at least 1");
  const std::int64_t local_bsz =
      ceil_div(batch_size, allocation.num_replicas * (std::int64_t{accum_steps} + 1));
  return with_rates({batch_size, local_bsz, accum_steps}, step_times(model, allocation, local_bsz),
                    reference_batch_size, noise);
}

BatchPlan best_plan(const ThroughputModel& model, Allocation allocation, const BatchLimits& limits,
                    std::optional<GradientNoise> noise) {
  validate(allocation);
  validate(limits);
  validate(noise);
  return PlanSearch(model, allocation, limits, noise).run();
}

ScalingPlan plan_scaling(const ThroughputModel& model, const std::vector<Allocation>& allocations,
                         const BatchLimits& limits, std::optional<GradientNoise> noise,
                         const ScalingOptions& options) {
  require(!allocations.empty(), "the number of allocations", 0, "be at least 1");
  require(options.min_return >= 0 && options.min_return <= 1, "min_return", options.min_return,
          "be from 0 to 1");
  const double alone = best_plan(model, {1, 1}, limits, noise).goodput;
  ScalingPlan scaling;
  for (const Allocation allocation : allocations) {
    const BatchPlan plan = best_plan(model, allocation, limits, noise);
    scaling.allocations.push_back({allocation, plan, plan.goodput / alone});
  }
  // Comparing all with all looks past a dip, such as the first step onto a second node.
  const auto profit = [&](const AllocationPlan& row) {
    return row.speedup - options.min_return * row.allocation.num_replicas;
  };
  scaling.last_paying =
      std::ranges::max_element(scaling.allocations, {}, profit) - scaling.allocations.begin();
  return scaling;
}

}  // namespace limber
