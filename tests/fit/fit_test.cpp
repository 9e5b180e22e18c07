#include "limber/fit/fit.hpp"

#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "limber/base/error.hpp"
#include "limber/fit/goodput.hpp"

namespace limber {
namespace {

using ::testing::Contains;
using ::testing::ElementsAre;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::IsEmpty;
using ::testing::ThrowsMessage;

constexpr PolluxParameters kTruth{0.02, 0.0005, 0.1, 0.004, 0.04, 0.008, 2};
const std::vector<Allocation> kAllocations{{1, 1}, {1, 2}, {1, 3},  {1, 4},  {2, 2},  {2, 8},
                                           {3, 6}, {4, 4}, {4, 16}, {8, 16}, {8, 32}, {16, 64}};

ProfileRow optim_steps(double seconds, double sync = 0, std::int64_t count = 1000) {
  const auto steps = static_cast<double>(count);
  return {
      .optim_count = count, .optim_step_time = steps * seconds, .optim_sync_time = steps * sync};
}

// Rows of `truth`, with independent noise of that relative size on compute and on sync times.
ProfileTable synthetic(const ThroughputModel& truth, double noise, unsigned seed = 1) {
  std::mt19937 random(seed);
  std::normal_distribution<> normal;
  ProfileTable table;
  for (const Allocation allocation : kAllocations) {
    for (const std::int64_t batch : {8, 16, 32, 64, 128, 256, 512}) {
      const double compute = truth.accum_step_time(allocation, batch);
      const double sync =
          (truth.optim_step_time(allocation, batch) - compute) * std::exp(noise * normal(random));
      table[{allocation.num_nodes, allocation.num_replicas, batch}] =
          optim_steps(compute * std::exp(noise * normal(random)) + sync, sync);
    }
  }
  return table;
}

double term(const ThroughputModel& model, std::string_view name) {
  for (const ModelTerm& candidate : model.terms()) {
    if (candidate.name == name) return candidate.value;
  }
  throw Error("no such term");
}

// The largest relative difference between two models' optimizer steps.
double distance(const ThroughputModel& a, const ThroughputModel& b) {
  double largest = 0;
  for (const Allocation allocation : kAllocations) {
    for (const std::int64_t batch : {8, 32, 100, 512}) {
      const double ratio =
          a.optim_step_time(allocation, batch) / b.optim_step_time(allocation, batch);
      largest = std::max(largest, std::abs(ratio - 1));
    }
  }
  return largest;
}

void expect_sane(const FitResult& fit) {
  EXPECT_TRUE(std::isfinite(fit.mean_error));
  const ThroughputModel model = decode_model(encode_model(fit.model));
  for (const Allocation allocation : {Allocation{1, 1}, {1, 8}, {2, 2}, {4096, 32768}}) {
    for (const std::int64_t batch : {1, 100, 1'000'000'000}) {
      const double time = model.optim_step_time(allocation, batch);
      const auto [low, high] = model.optim_step_interval(allocation, batch);
      EXPECT_TRUE(0 < low && low <= time && time < high && std::isfinite(high)) << time;
      EXPECT_LE(model.accum_step_time(allocation, batch), time);
    }
  }
  EXPECT_GT(best_plan(model, {2, 4}, {32, 32, 4096}, {{1, 10}}).goodput, 0);
}

TEST(Fit, RecoversKnownParametersFrom100MicrosecondsTo100Seconds) {
  for (const double scale : {0.004, 0.1, 1.0, 30.0, 300.0}) {
    SCOPED_TRACE(scale);
    const ThroughputModel truth({kTruth.alpha_c * scale, kTruth.beta_c * scale,
                                 kTruth.alpha_n * scale, kTruth.beta_n * scale,
                                 kTruth.alpha_r * scale, kTruth.beta_r * scale, kTruth.gamma});
    const ProfileTable table = synthetic(truth, 0.03, static_cast<unsigned>(1000 * scale));
    const ThroughputModel pollux = fit_model(table, {.kind = ModelKind::kPollux}).model;
    for (const ModelTerm& known : truth.terms()) {
      const double tolerance = known.name == "beta_r" ? 0.2 : 0.08;  // only three sizes show it
      EXPECT_NEAR(term(pollux, known.name) / known.value, 1, tolerance) << known.name;
    }
    const ThroughputModel extended = fit_model(table).model;
    EXPECT_LT(distance(extended, truth), 0.05);
    EXPECT_EQ(extended.pollux().alpha_n, pollux.pollux().alpha_n);
  }
}

TEST(Fit, PolluxFindsTheGlobalMinimumOfRandomModels) {
  std::mt19937 random(3);
  const auto between = [&](double low, double high) {
    return low * std::pow(high / low, std::uniform_real_distribution<>()(random));
  };
  for (int trial = 0; trial < 60; ++trial) {
    const ThroughputModel truth({between(0.003, 0.3), between(1e-5, 1e-2), between(0.01, 3),
                                 between(1e-4, 0.05), between(0.003, 1), between(1e-4, 0.05),
                                 between(1, 9)});
    const ProfileTable table = synthetic(truth, 0);
    EXPECT_LT(distance(fit_model(table, {.kind = ModelKind::kPollux}).model, truth), 0.02) << trial;
    EXPECT_LT(distance(fit_model(table).model, truth), 0.02) << trial;
  }
}

TEST(Fit, FindsContentionAndSlowPairsOfNodes) {
  const ThroughputModel pollux(kTruth);
  ProfileTable table;
  for (const auto& [key, row] : synthetic(pollux, 0)) {
    const double compute = (0.02 + 0.0005 * static_cast<double>(key.local_bsz)) *
                           (1 + 0.1 * std::log2(1.0 * key.num_replicas / key.num_nodes));
    const double ring = 2 * (key.num_replicas - 1.0) / key.num_replicas;
    const double sync = ring * (key.num_nodes == 1 ? 0.02 : key.num_nodes == 2 ? 0.15 : 0.1);
    table[key] = optim_steps(compute + sync, sync);
  }
  const FitResult fit = fit_model(table, {.report_left_out = true});
  EXPECT_NEAR(term(fit.model, "compute_contention"), 0.1, 0.01);
  EXPECT_NEAR(term(fit.model, "two_node_factor"), 1.5, 0.2);
  EXPECT_LT(fit.mean_error, 0.01);
  EXPECT_GT(fit.left_out->mean_error, 1.5 * fit.mean_error);
  EXPECT_GT(fit_model(table, {.kind = ModelKind::kPollux}).mean_error, 0.05);
}

TEST(Fit, FollowsARingWhoseLatencyGrowsWithEveryNode) {
  const auto row_at = [](int nodes, int replicas, std::int64_t batch) {
    const double sync = replicas == 1 ? 0 : 2e-4 * (nodes - 1) + 2e-5 * replicas / nodes;
    return optim_steps(2e-4 + 2e-6 * static_cast<double>(batch) + sync, sync, 1);
  };
  ProfileTable table;
  for (const int nodes : {1, 2, 4, 6}) {
    for (const int replicas : {nodes, 2 * nodes, 4 * nodes}) {
      for (const std::int64_t batch : {16, 128, 1024}) {
        table[{nodes, replicas, batch}] = row_at(nodes, replicas, batch);
      }
    }
  }
  const ThroughputModel model = fit_model(table).model;
  EXPECT_NEAR(term(model, "hop_time"), 2e-4, 4e-5);
  EXPECT_NEAR(model.optim_step_time({32, 32}, 64) / row_at(32, 32, 64).optim_step_time, 1, 0.15);
}

TEST(Fit, SeparatesTheUpdateFromCompute) {
  for (const bool accumulates : {true, false}) {
    ProfileTable table;
    for (const std::int64_t batch : {16, 64, 256}) {
      const double compute = 0.002 + 1e-4 * static_cast<double>(batch);
      ProfileRow& row = table[{1, 1, batch}] = optim_steps(compute + 0.006);
      if (accumulates) row += {.accum_count = 3000, .accum_step_time = 3000 * compute};
      if (!accumulates) row.optim_update_time = 1000 * 0.006;
    }
    const ThroughputModel model = fit_model(table).model;
    EXPECT_NEAR(term(model, "update_time"), 0.006, 2e-4);
    EXPECT_NEAR(model.accum_step_time({}, 32), 0.0052, 2e-4);
    EXPECT_NEAR(model.optim_step_time({}, 32), 0.0112, 3e-4);
  }
}

TEST(Fit, IntervalsCoverNineInTenFreshRowsAndWidenOutsideTheData) {
  const ThroughputModel truth(kTruth);
  const FitResult fit = fit_model(synthetic(truth, 0.1), {.report_left_out = true});
  double covered = 0;
  double total = 0;
  for (unsigned seed = 2; seed < 12; ++seed) {
    for (const auto& [key, row] : synthetic(truth, 0.1, seed)) {
      const auto [low, high] =
          fit.model.optim_step_interval({key.num_nodes, key.num_replicas}, key.local_bsz);
      covered += low * 1000 <= row.optim_step_time && row.optim_step_time <= high * 1000 ? 1 : 0;
      ++total;
    }
  }
  EXPECT_NEAR(covered / total, 0.9, 0.06);
  EXPECT_NEAR(fit.left_out->coverage, 0.9, 0.08);
  EXPECT_NEAR(fit.left_out->mean_error, 0.07, 0.02);
  EXPECT_TRUE(fit.left_out->whole_allocations);
  const auto width = [&](Allocation allocation) {
    const auto [low, high] = fit.model.optim_step_interval(allocation, 64);
    return std::log(high / low);
  };
  EXPECT_GT(width({256, 1024}), 1.5 * width({4, 16}));
}

TEST(Fit, OneOutlierDoesNotMoveIt) {
  for (const bool small : {false, true}) {
    ProfileTable clean = synthetic(ThroughputModel(kTruth), small ? 0.005 : 0.02);
    std::erase_if(clean, [&](const auto& entry) {
      const auto [nodes, replicas, batch] = entry.first;
      return small && (replicas == 3 || nodes > 2 || (batch != 8 && batch != 64 && batch != 512));
    });
    const ThroughputModel before = fit_model(clean).model;
    for (const ProfileKey key : {ProfileKey{1, 1, 8}, {1, 2, 64}, {1, 4, 512}, {2, 8, 64}}) {
      for (const double factor : {0.1, 2.0, 1000.0}) {
        ProfileTable table = clean;
        table[key].optim_step_time *= factor;
        const FitResult fit = fit_model(table);
        EXPECT_EQ(fit.worst_rows.front().key, key);
        for (const auto& [at, row] : clean) {
          const Allocation allocation{at.num_nodes, at.num_replicas};
          EXPECT_NEAR(fit.model.optim_step_time(allocation, at.local_bsz) /
                          before.optim_step_time(allocation, at.local_bsz),
                      1, 0.02)
              << small << ' ' << key.num_replicas << ' ' << factor;
        }
      }
    }
  }
}

TEST(Fit, RowsOfManySteadyStepsWeighMore) {
  // Every other row is 15% slower, and `doubt` casts doubt on one half or on the other.
  const auto slowdown = [](bool doubt_slow, auto doubt) {
    ProfileTable table;
    for (std::int64_t batch = 100; batch < 110; ++batch) {
      const bool slow = batch % 2 == 1;
      const double seconds = (slow ? 1.15e-3 : 1e-3) * static_cast<double>(batch);
      table[{1, 1, batch}] = slow == doubt_slow ? doubt(seconds) : optim_steps(seconds);
    }
    return fit_model(table, {.kind = ModelKind::kPollux}).model.optim_step_time({}, 105) / 0.105;
  };
  const auto one_step = [](double seconds) { return optim_steps(seconds, 0, 1); };
  const auto erratic = [](double seconds) {
    ProfileRow row = optim_steps(seconds);
    row.optim_step_time_sqr = 1000 * 50 * seconds * seconds;
    return row;
  };
  EXPECT_NEAR(slowdown(true, one_step), 1, 0.02);
  EXPECT_NEAR(slowdown(false, one_step), 1.15, 0.02);
  EXPECT_NEAR(slowdown(true, erratic), 1, 0.02);
}

TEST(Fit, FollowsAFewCpuRowsCloselyAndExtrapolatesSanely) {
  // A cache that overflows, so that no straight line passes through the rows.
  const std::vector<std::pair<std::int64_t, double>> computes{
      {16, 1.3e-4}, {32, 1.9e-4}, {64, 3.1e-4}, {128, 6.6e-4}, {256, 1.25e-3}};
  for (const int replicas : {1, 2, 3}) {
    ProfileTable table;
    const double sync = 6e-5 * (replicas - 1);
    for (const auto& [batch, compute] : computes) {
      ProfileRow& row = table[{1, replicas, batch}] = optim_steps(compute + sync + 5e-5, sync);
      row.optim_update_time = 1000 * 5e-5;
      const FitResult fit = fit_model(table);
      EXPECT_LT(fit.mean_error, 0.02) << replicas << ' ' << batch;
      const double growth = fit.model.optim_step_time({1, replicas}, 2 * batch) /
                            fit.model.optim_step_time({1, replicas}, batch);
      EXPECT_TRUE(growth > 1.1 && growth <= 2) << growth;
    }
  }
}

TEST(Fit, FollowsAnAllocationThatOversubscribesItsCores) {
  ProfileTable table;
  for (const int replicas : {1, 2, 3}) {
    for (const std::int64_t batch : {32, 64, 128}) {
      const double compute = (1e-4 + 1e-5 * static_cast<double>(batch)) * (replicas == 3 ? 1.6 : 1);
      const double sync = replicas == 3 ? 9e-4 : replicas == 2 ? 4e-5 : 0;
      table[{1, replicas, batch}] = optim_steps(compute + sync, sync);
    }
  }
  const PredictedRow worst = fit_model(table).worst_rows.front();
  EXPECT_NEAR(worst.predicted / worst.measured, 1, 0.05);
}

TEST(Fit, OneRowIsReproducedAndItsGapsAreNamed) {
  const FitResult fit = fit_model({{{1, 1, 64}, optim_steps(0.25)}}, {.report_left_out = true});
  expect_sane(fit);
  EXPECT_LT(fit.mean_error, 0.005);
  EXPECT_FALSE(fit.left_out);
  EXPECT_THAT(fit.gaps, ElementsAre(Field(&DataGap::measurement, "time a local batch of 128"),
                                    Field(&DataGap::measurement, HasSubstr("2 replicas on 1 node")),
                                    Field(&DataGap::unknown, HasSubstr("no multi-node row")),
                                    Field(&DataGap::unknown, HasSubstr("update time"))));
  const auto [low, high] = fit.model.optim_step_interval({4, 16}, 64);
  EXPECT_GT(low, 0.2);
  EXPECT_GT(high, 4 * low);
}

TEST(Fit, ThoroughDataHasNoGaps) {
  ProfileTable table = synthetic(ThroughputModel(kTruth), 0);
  table[{1, 1, 8}] += {.accum_count = 10, .accum_step_time = 0.24};
  EXPECT_THAT(fit_model(table).gaps, IsEmpty());
}

TEST(Fit, NamesWhatTooFewAllocationsLeaveOpen) {
  ProfileTable table = synthetic(ThroughputModel(kTruth), 0);
  table[{1, 1, 8}] += {.accum_count = 10, .accum_step_time = 0.24};
  std::erase_if(table, [](const auto& entry) { return entry.first.num_replicas > 2; });
  EXPECT_THAT(fit_model(table).gaps,
              ElementsAre(Field(&DataGap::measurement, "time 4 replicas on 1 node"),
                          Field(&DataGap::measurement, "time 4 nodes"),
                          Field(&DataGap::measurement, "time 2 nodes with 2 replicas on each")));
  table[{4, 8, 8}] = optim_steps(0.13, 0.1);
  EXPECT_THAT(fit_model(table).gaps, Contains(Field(&DataGap::measurement, "time 8 nodes")));
}

TEST(Fit, TakesOneBatchSizeOrNoSyncTimes) {
  const ProfileTable full = synthetic(ThroughputModel(kTruth), 0.01);
  ProfileTable one_batch = full;
  std::erase_if(one_batch, [](const auto& entry) { return entry.first.local_bsz != 64; });
  ProfileTable no_sync = full;
  for (auto& [key, row] : no_sync) row.optim_sync_time = 0;
  for (const ProfileTable& table : {one_batch, no_sync}) {
    const FitResult fit = fit_model(table);
    expect_sane(fit);
    EXPECT_LT(fit.mean_error, 0.015);
  }
  std::erase_if(no_sync, [](const auto& entry) { return entry.first.num_nodes == 1; });
  EXPECT_THAT(fit_model(no_sync).gaps, Contains(Field(&DataGap::unknown, HasSubstr("sync time"))));
}

TEST(Fit, TakesAccumulationStepsAlone) {
  const FitResult fit = fit_model({{{2, 4, 10}, {.accum_count = 50, .accum_step_time = 1}},
                                   {{2, 4, 20}, {.accum_count = 50, .accum_step_time = 1.5}},
                                   {{2, 4, 40}, {.accum_count = 50, .accum_step_time = 2.5}}},
                                  {.report_left_out = true});
  expect_sane(fit);
  EXPECT_NEAR(fit.model.accum_step_time({2, 4}, 30), 0.04, 0.001);
  EXPECT_THAT(fit.gaps, Contains(Field(&DataGap::unknown, HasSubstr("only accumulation steps"))));
}

TEST(Fit, SetsAsideWhatMakesNoSenseAndSaysSo) {
  const FitResult fit = fit_model({{{1, 2, 8}, optim_steps(0.1, 0.3)},
                                   {{1, 2, 16}, {}},
                                   {{1, 2, 32}, optim_steps(NAN)},
                                   {{1, 2, 64}, optim_steps(0)},
                                   {{3, 2, 64}, optim_steps(1)}});
  expect_sane(fit);
  EXPECT_EQ(fit.rows_used, 1);
  EXPECT_LT(fit.mean_error, 0.01);
  EXPECT_THAT(fit.notes, ElementsAre(HasSubstr("zero steps (1 row: num_nodes 1, num_replicas 2"),
                                     HasSubstr("sync time"), HasSubstr("impossible allocation"),
                                     HasSubstr("1e9 s (2 rows")));
  EXPECT_THAT([] { fit_model({}); }, ThrowsMessage<Error>(HasSubstr("no step was timed")));
  const ProfileTable uncounted{{{1, 1, 8}, {}}};
  EXPECT_THAT([&] { fit_model(uncounted); }, ThrowsMessage<Error>(HasSubstr("zero steps")));
}

TEST(Fit, WildTablesGiveFiniteModels) {
  std::mt19937 random(4);
  for (int trial = 0; trial < 300; ++trial) {
    SCOPED_TRACE(trial);
    const auto up_to = [&](double most) {
      return std::pow(most, std::uniform_real_distribution<>()(random));
    };
    const auto seconds = [&] { return 1e-8 * up_to(trial % 2 == 0 ? 1e16 : 100); };
    ProfileTable table;
    for (int rows = 1 + trial % 9; rows > 0; --rows) {
      const auto nodes = static_cast<int>(up_to(trial % 3 == 0 ? 4e4 : 4));
      const auto replicas = static_cast<int>(nodes * up_to(trial % 3 == 0 ? 4e4 : 4));
      const auto batch = static_cast<std::int64_t>(up_to(trial % 5 == 0 ? 9e18 : 64));
      ProfileRow& row = table[{nodes, replicas, batch}] =
          optim_steps(seconds(), seconds(), static_cast<std::int64_t>(up_to(1e15)));
      row.optim_update_time = seconds();
      row.optim_step_time_sqr = trial % 7 == 0 ? INFINITY : seconds();
      if (random() % 3 == 0) row += {.accum_count = 1, .accum_step_time = seconds()};
    }
    expect_sane(
        fit_model(table, {.kind = trial % 4 == 0 ? ModelKind::kPollux : ModelKind::kDefault}));
  }
}

TEST(Fit, AHugeTableIsSampledWithoutLosingItsRareRows) {
  const ThroughputModel truth(kTruth);
  ProfileTable table = synthetic(truth, 0);
  for (std::int64_t batch = 1; batch <= 25'000; ++batch) {
    table[{1, 1, batch}] = optim_steps(truth.optim_step_time({}, batch));
  }
  const FitResult fit = fit_model(table);
  EXPECT_EQ(fit.rows_used, 20'000);
  EXPECT_THAT(fit.notes, ElementsAre(HasSubstr("20000 of the 25077 rows")));
  EXPECT_LT(distance(fit.model, truth), 0.01);
}

}  // namespace
}  // namespace limber
