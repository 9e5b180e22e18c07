// What the fit says of allocations that it never saw.

#include <gmock/gmock.h>

#include <array>
#include <functional>

#include "limber/base/error.hpp"
#include "limber/fit/fit.hpp"
#include "simulated_clusters.hpp"

namespace limber::test {
namespace {

using ::testing::Contains;
using ::testing::Field;
using ::testing::HasSubstr;
using ::testing::ThrowsMessage;

using Times = std::function<double(Allocation, std::int64_t)>;

double compute_of(std::int64_t batch) {
  return 0.02 + 0.001 * static_cast<double>(batch);
}

ProfileTable table_of(int most_nodes, const Times& step_time) {
  ProfileTable table;
  for (int nodes = 1; nodes <= most_nodes; ++nodes) {
    for (int replicas = nodes; replicas <= 8 * nodes; replicas += nodes) {
      for (const std::int64_t batch : {16, 32, 64, 128, 256}) {
        const double step = step_time({nodes, replicas}, batch);
        table[{nodes, replicas, batch}] = {
            .optim_count = 1, .optim_step_time = step, .optim_sync_time = step - compute_of(batch)};
      }
    }
  }
  return table;
}

// A fifth replica on a node crosses to the other socket, which no smooth term can follow.
double with_two_sockets(Allocation allocation, std::int64_t batch) {
  constexpr std::array kBusTimes{0.0, 0.01, 0.012, 0.014, 0.09, 0.095, 0.1, 0.105};
  return compute_of(batch) + kBusTimes[allocation.num_replicas / allocation.num_nodes - 1] +
         (allocation.num_nodes > 1 ? 0.003 : 0);
}

// By question, on links of over 10 Gbit/s and on the rest. The widths bound it from above.
constexpr std::array<double, kQuestions> kLeastCoverage{0.85, 0.72, 0.9, 0.86, 0.78, 0.94};
constexpr std::array<double, kQuestions> kLeastCoverageIfSlow{0.87, 0.77, 0.7, 0.74, 0.73, 0.82};

TEST(Extrapolation, HoldsOnEverySimulatedCluster) {
  for (const SimulatedCluster& cluster : kSimulatedClusters) {
    SCOPED_TRACE(cluster.name);
    const auto scores = score_fit(cluster, 1, 12);
    EXPECT_GE(mean_coverage(scores), 0.8);
    EXPECT_LE(mean_coverage(scores), 0.97);
    EXPECT_LT(scores[kOtherHalf].error, 0.1);
    const bool large = cluster.gpus_per_node == 8;
    EXPECT_LT(scores[kSecondNode].width, large ? 2.5 : 3.5);
    EXPECT_LT(scores[kSecondNodeGivenSize].width, large ? 2.8 : 4.5);
    EXPECT_LT(scores[kSecondNodeGivenLink].width, scores[kSecondNode].width);
    EXPECT_LT(scores[kFiveNodes].width, 2.2);
    const bool fast = cluster.link_gbps >= 50;
    for (int question = 0; question < kQuestions; ++question) {
      const auto& least = cluster.link_gbps > 10 ? kLeastCoverage : kLeastCoverageIfSlow;
      EXPECT_GE(scores[question].coverage, least[question]) << question;
    }
    EXPECT_LT(scores[kSecondNodeGivenSize].error, fast ? 0.16 : 0.45);
    EXPECT_LT(scores[kSecondNode].error, fast ? 0.16 : 0.45);
    EXPECT_LT(scores[kSecondNodeGivenLink].error, fast ? 0.16 : 0.3);
    EXPECT_LT(scores[kFiveNodes].error, fast ? 0.11 : 0.2);
  }
}

TEST(Extrapolation, IsAnchoredAtEqualReplicasPerNode) {
  for (const int measured : {1, 2}) {
    const ThroughputModel model = fit_model(table_of(measured, with_two_sockets)).model;
    for (const int per_node : {4, 5, 8}) {
      for (const std::int64_t batch : {16, 100}) {
        const Allocation twice{2 * measured, 2 * measured * per_node};
        EXPECT_NEAR(model.optim_step_time(twice, batch) / with_two_sockets(twice, batch), 1, 0.15)
            << measured << ' ' << per_node << ' ' << batch;
      }
    }
  }
}

TEST(Extrapolation, CrowdingThatFitsPolluxDoesNotGrowWithTheNodes) {
  const auto crowded = [](Allocation allocation, std::int64_t batch) {
    const auto [nodes, replicas] = allocation;
    return compute_of(batch) + 0.02 * (1.0 * replicas / nodes - 1) + (nodes > 1 ? 0.005 : 0);
  };
  const ThroughputModel model = fit_model(table_of(2, crowded)).model;
  EXPECT_NEAR(model.optim_step_time({2, 16}, 16) / crowded({2, 16}, 16), 1, 0.02);
  EXPECT_NEAR(model.optim_step_time({5, 40}, 16) / crowded({5, 40}, 16), 1, 0.1);

  ProfileTable sparse = table_of(2, crowded);
  std::erase_if(sparse, [](const auto& row) {
    return row.first.num_nodes == 2 && row.first.num_replicas > 2;
  });
  EXPECT_NEAR(fit_model(sparse).model.optim_step_time({2, 16}, 16) / crowded({2, 16}, 16), 1, 0.1);
}

TEST(Extrapolation, MoreNodesMayBeMuchSlowerButHardlyFaster) {
  const auto crowded = [](Allocation allocation, std::int64_t batch) {
    return compute_of(batch) + 0.005 * (allocation.num_replicas - 1);
  };
  const ThroughputModel model = fit_model(table_of(1, crowded)).model;
  const double time = model.optim_step_time({2, 16}, 16);
  const auto [low, high] = model.optim_step_interval({2, 16}, 16);
  EXPECT_GT(low, 0.9 * model.optim_step_interval({1, 8}, 16).low);
  EXPECT_GT(high / time, 1.5 * time / low);
}

TEST(Extrapolation, TheLinksSpeedStandsInForARowAcrossNodes) {
  const ProfileTable table = table_of(1, with_two_sockets);
  for (const ModelKind kind : {ModelKind::kDefault, ModelKind::kPollux}) {
    const FitResult fit =
        fit_model(table, {.kind = kind, .gradient_bytes = 500'000'000, .link_gbps = 1});
    const double time = fit.model.optim_step_time({2, 2}, 16);
    EXPECT_TRUE(time > 4 && time < 10) << time;  // the wire alone takes 4 s
    EXPECT_THAT(fit.gaps, Contains(Field(&DataGap::unknown, HasSubstr("500 MB at 1 Gbit/s"))));
  }
  const auto interval = [&](const FitOptions& options) {
    return fit_model(table, options).model.optim_step_interval({2, 2}, 16);
  };
  EXPECT_LT(interval({.gradient_bytes = 50'000'000, .link_gbps = 400}).high, interval({}).high / 2);

  const ProfileTable measured = table_of(2, with_two_sockets);
  const FitResult needless = fit_model(measured, {.gradient_bytes = 1, .link_gbps = 1});
  EXPECT_EQ(encode_model(needless.model), encode_model(fit_model(measured).model));
  EXPECT_THAT(needless.notes, Contains(HasSubstr("did not need the link's speed")));
  EXPECT_THAT([&] { fit_model(table, {.link_gbps = 1}); },
              ThrowsMessage<UsageError>(HasSubstr("gradient_bytes is unset")));
}

TEST(LeftOut, NoFoldLosesAWholeBatchSize) {
  for (const int allocations : {3, 4, 7}) {
    ProfileTable table;
    for (int replicas = 1; replicas <= allocations; ++replicas) {
      for (const std::int64_t batch : {16, 24, 32, 48, 64}) {
        const double compute = compute_of(batch) * (batch % 3 == 0 ? 1.3 : 1);  // slow kernels
        const double sync = 0.002 * (replicas - 1);
        table[{1, replicas, batch}] = {
            .optim_count = 1, .optim_step_time = compute + sync, .optim_sync_time = sync};
      }
    }
    EXPECT_LT(fit_model(table, {.report_left_out = true}).left_out->mean_error, 0.04)
        << allocations;
  }
}

}  // namespace
}  // namespace limber::test
