#include "limber/fit/goodput.hpp"

#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <random>

#include "limber/base/error.hpp"
#include "limber/fit/fit.hpp"

namespace limber {
namespace {

using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

constexpr PolluxParameters kReference{0.0178, 0.0007, 0.1277, 0.0026, 0.0342, 0.0016, 2.2};
constexpr std::int64_t kHuge = std::numeric_limits<std::int64_t>::max();

TEST(Goodput, MatchesTheFiguresOfAdaptDl) {
  struct Case {
    Allocation allocation;
    std::int64_t local_bsz;
    int accum_steps;
    double throughput, low_noise_efficiency, high_noise_efficiency;
  };
  const ThroughputModel model(kReference);
  for (const Case& c : {Case{{1, 1}, 128, 0, 1191.8063, 1, 1},
                        Case{{1, 1}, 128, 3, 1191.8063, 0.33333333, 0.91176471},
                        Case{{1, 2}, 64, 0, 1837.8578, 1, 1},
                        Case{{1, 4}, 256, 0, 5138.0136, 0.17647059, 0.81578947},
                        Case{{2, 2}, 64, 1, 1268.7522, 0.6, 0.96875},
                        Case{{4, 16}, 32, 0, 3057.8507, 0.33333333, 0.91176471},
                        Case{{16, 64}, 64, 2, 29355.074, 0.015544041, 0.24603175}}) {
    const std::int64_t batch = c.allocation.num_replicas * c.local_bsz * (c.accum_steps + 1);
    const auto low = evaluate_plan(model, c.allocation, batch, c.accum_steps, 128, {{1, 0.5}});
    const auto high = evaluate_plan(model, c.allocation, batch, c.accum_steps, 128, {{0.1, 3}});
    EXPECT_EQ(low.local_bsz, c.local_bsz);
    EXPECT_NEAR(low.throughput / c.throughput, 1, 1e-7);
    EXPECT_NEAR(low.efficiency, c.low_noise_efficiency, 1e-8);
    EXPECT_NEAR(high.efficiency, c.high_noise_efficiency, 1e-8);
    EXPECT_DOUBLE_EQ(high.goodput, high.throughput * high.efficiency);
  }
}

TEST(Goodput, GainIsFiniteAtTheExtremes) {
  EXPECT_EQ(gain({0, 0}, 8), 1);
  EXPECT_EQ(gain({0, 0}, 0.5), 0.5);
  EXPECT_EQ(gain({0, 5e-324}, 8), 8);
  EXPECT_EQ(gain({1, 0}, 8), 1);
  EXPECT_DOUBLE_EQ(gain({1e308, 1e308}, 3), 1.5);
  EXPECT_EQ(efficiency({1, 1}, 0.25), 1);
}

TEST(Goodput, ABatchNeedNotDivideEvenly) {
  const ThroughputModel model(kReference);
  EXPECT_EQ(evaluate_plan(model, {1, 3}, 64, 0, 64, {}).local_bsz, 22);
  EXPECT_EQ(evaluate_plan(model, {1, 3}, 2, 0, 2, {}).local_bsz, 1);
  const BatchPlan capped = best_plan(model, {1, 3}, {64, 64, 64, 10}, {});
  EXPECT_EQ(capped.batch_size, 64);
  EXPECT_EQ(capped.local_bsz, 8);
  EXPECT_EQ(capped.accum_steps, 2);
}

struct Problem {
  ThroughputModel model;
  Allocation allocation;
  BatchLimits limits;
  std::optional<GradientNoise> noise;
};

Problem random_problem(std::mt19937& random, double largest_batch) {
  const auto between = [&](double low, double high) {
    return low * std::pow(high / low, std::uniform_real_distribution<>()(random));
  };
  const auto whole = [&](double high) { return static_cast<int>(between(1, high + 1)); };
  const ThroughputModel model({between(1e-4, 0.1), between(1e-5, 1e-2), between(1e-3, 1),
                               between(1e-4, 1e-2), between(1e-4, 0.1), between(1e-4, 1e-2),
                               between(1, 10)});
  const int replicas = whole(8);
  Problem problem{model, {whole(replicas), replicas}, {whole(200), whole(largest_batch)}, {}};
  BatchLimits& limits = problem.limits;
  limits.max_batch_size = random() % 4 == 0
                              ? limits.min_batch_size
                              : std::max<std::int64_t>(limits.min_batch_size, whole(largest_batch));
  if (random() % 2 == 0) limits.max_local_batch_size = whole(largest_batch / 2);
  if (random() % 4 != 0) problem.noise = GradientNoise{1, between(0.01, 1000)};
  return problem;
}

void expect_within_limits(const Problem& p, const BatchPlan& plan) {
  EXPECT_GE(plan.batch_size, p.limits.min_batch_size);
  EXPECT_LE(plan.batch_size, p.limits.max_batch_size);
  EXPECT_LE(plan.local_bsz, p.limits.max_local_batch_size.value_or(kHuge));
  const BatchPlan again = evaluate_plan(p.model, p.allocation, plan.batch_size, plan.accum_steps,
                                        p.limits.reference_batch_size, p.noise);
  EXPECT_EQ(plan.local_bsz, again.local_bsz);
  EXPECT_EQ(plan.goodput, again.goodput);
}

// The best goodput of any accumulation, over batches that are `stride` apart.
double brute_force(const Problem& p, int stride) {
  double best = 0;
  for (auto batch = p.limits.min_batch_size; batch <= p.limits.max_batch_size; batch += stride) {
    for (int accum = 0; accum * p.allocation.num_replicas < batch && accum < 200; ++accum) {
      const BatchPlan plan = evaluate_plan(p.model, p.allocation, batch, accum,
                                           p.limits.reference_batch_size, p.noise);
      if (plan.local_bsz <= p.limits.max_local_batch_size.value_or(kHuge)) {
        best = std::max(best, plan.goodput);
      }
    }
  }
  return best;
}

TEST(BestPlan, AgreesWithBruteForceOnSmallCases) {
  std::mt19937 random(1);
  for (int trial = 0; trial < 500; ++trial) {
    SCOPED_TRACE(trial);
    const Problem p = random_problem(random, 200);
    const BatchPlan plan = best_plan(p.model, p.allocation, p.limits, p.noise);
    expect_within_limits(p, plan);
    EXPECT_NEAR(plan.goodput / brute_force(p, 1), 1, 1e-9);
  }
}

TEST(BestPlan, IsCloseToBruteForceOnLargeCases) {
  std::mt19937 random(2);
  for (int trial = 0; trial < 200; ++trial) {
    SCOPED_TRACE(trial);
    const Problem p = random_problem(random, 30000);
    const BatchPlan plan = best_plan(p.model, p.allocation, p.limits, p.noise);
    expect_within_limits(p, plan);
    EXPECT_GE(plan.goodput, 0.998 * brute_force(p, 97));
  }
}

TEST(BestPlan, AgreesWithBruteForceWhenSomeBatchSizesAreSlow) {
  ProfileTable table;
  for (const auto& [batch, seconds] :
       {std::pair{4, 0.26}, {6, 0.45}, {8, 0.32}, {11, 0.57}, {16, 0.56}}) {
    for (const int replicas : {1, 2, 4}) {
      const double sync = 0.02 * (replicas - 1);
      table[{1, replicas, batch}] = {
          .optim_count = 1, .optim_step_time = seconds + sync, .optim_sync_time = sync};
    }
  }
  const ThroughputModel model = fit_model(table).model;
  ASSERT_GT(model.accum_step_time({}, 6), model.accum_step_time({}, 8));
  std::mt19937 random(3);
  for (int trial = 0; trial < 200; ++trial) {
    Problem p = random_problem(random, 100);
    p.model = model;
    const BatchPlan plan = best_plan(p.model, p.allocation, p.limits, p.noise);
    EXPECT_NEAR(plan.goodput / brute_force(p, 1), 1, 1e-9) << trial;
  }
}

TEST(BestPlan, CanBeHeldToTheFewestMicroBatchesAsAJobIs) {
  ProfileTable table;  // the wait for other replicas grows with the last micro-batch
  for (const int batch : {4, 16, 64}) {
    table[{1, 4, batch}] = {
        .optim_count = 1, .optim_step_time = 0.001 + 0.02 * batch, .optim_sync_time = 0.01 * batch};
  }
  const ThroughputModel waiting = fit_model(table).model;
  ASSERT_GT(best_plan(waiting, {1, 4}, {256, 256, 256}, {}).accum_steps, 0);
  std::mt19937 random(4);
  for (int trial = 0; trial < 400; ++trial) {
    SCOPED_TRACE(trial);
    const bool large = trial % 8 == 0;
    Problem p = random_problem(random, large ? 8000 : 200);
    if (trial % 3 != 0) p.model = waiting;
    p.limits.accumulation = Accumulation::kOnlyOverCap;
    const auto fewest = [&](std::int64_t batch) {
      return static_cast<int>((batch - 1) / p.allocation.num_replicas /
                              p.limits.max_local_batch_size.value_or(kHuge));
    };
    double best = 0;
    for (auto batch = p.limits.min_batch_size; batch <= p.limits.max_batch_size; ++batch) {
      best = std::max(best, evaluate_plan(p.model, p.allocation, batch, fewest(batch),
                                          p.limits.reference_batch_size, p.noise)
                                .goodput);
    }
    const BatchPlan plan = best_plan(p.model, p.allocation, p.limits, p.noise);
    expect_within_limits(p, plan);
    EXPECT_EQ(plan.accum_steps, fewest(plan.batch_size));
    EXPECT_NEAR(plan.goodput / best, 1, large ? 2e-3 : 1e-9);
  }
}

TEST(BestPlan, TakesTheWidestLimits) {
  for (const BatchLimits& limits : {BatchLimits{128, 1, kHuge}, BatchLimits{128, kHuge, kHuge},
                                    BatchLimits{128, 1, kHuge, 1}, BatchLimits{1, 1, 1}}) {
    for (const auto noise : {std::optional<GradientNoise>(), {{1, 30}}, {{0, 0}}}) {
      const Problem p{ThroughputModel(kReference), {2, 7}, limits, noise};
      expect_within_limits(p, best_plan(p.model, p.allocation, p.limits, p.noise));
    }
  }
}

TEST(BestPlan, DoesNotAccumulateForNothing) {
  EXPECT_EQ(best_plan(ThroughputModel(kReference), {1, 1}, {32, 32, 4096, 64}, {}).batch_size, 64);
}

TEST(BestPlan, NamesWhatIsImpossible) {
  const ThroughputModel model(kReference);
  const auto refuses = [&](Allocation allocation, BatchLimits limits, GradientNoise noise,
                           const char* message) {
    EXPECT_THAT([&] { best_plan(model, allocation, limits, noise); },
                ThrowsMessage<UsageError>(HasSubstr(message)));
  };
  refuses({3, 2}, {8, 8, 8}, {}, "num_nodes is 3, but must be at most num_replicas (2)");
  refuses({}, {8, 8, 4}, {}, "max_batch_size is 4, but must be at least min_batch_size (8)");
  refuses({}, {0, 8, 8}, {}, "reference_batch_size is 0");
  refuses({}, {8, 8, 8, 0}, {}, "max_local_batch_size is 0");
  refuses({}, {8, kHuge, kHuge, 1}, {}, "too many micro-batches");
  refuses({}, {8, 8, 8}, {1, NAN}, "var is nan");
}

TEST(PlanScaling, FindsWhereReplicasStopPayingEvenPastADip) {
  // A step takes 1 s per 100 samples, and 0.2 s more once there is a second node.
  const ThroughputModel model({.alpha_c = 0, .beta_c = 0.01, .alpha_n = 0.2});
  const std::vector<Allocation> allocations{{1, 1}, {1, 4}, {2, 5}, {4, 16}, {10, 40}, {100, 400}};
  const ScalingPlan scaling = plan_scaling(model, allocations, {400, 400, 400}, {});
  std::vector<double> speedups;
  speedups.reserve(allocations.size());
  for (const AllocationPlan& row : scaling.allocations) speedups.push_back(row.speedup);
  EXPECT_THAT(speedups, ::testing::Pointwise(::testing::DoubleNear(1e-9),
                                             {1.0, 4.0, 4.0, 4 / 0.45, 4 / 0.3, 4 / 0.21}));
  EXPECT_EQ(scaling.last_paying, 3);
  EXPECT_EQ(plan_scaling(model, allocations, {400, 400, 400}, {}, {0.1}).last_paying, 4);
  EXPECT_EQ(plan_scaling(model, allocations, {400, 400, 400}, {}, {0.9}).last_paying, 1);
}

}  // namespace
}  // namespace limber
