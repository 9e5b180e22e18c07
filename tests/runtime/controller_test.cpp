// The batch controller's decisions, on a simulated job with a simulated clock.

#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "simulated_job.hpp"

namespace limber::test {
namespace {

using testing::HasSubstr;

TEST(Controller, ClimbsToTheOptimumWithinAFewHundredStepsAtMostDoubling) {
  for (const double time_unit : {0.01, 1.0, 100.0}) {
    Simulation job({.fixed_seconds = 0.01 * time_unit,
                    .sample_seconds = 1e-4 * time_unit,
                    .sync_seconds = 0.005 * time_unit});
    job.run(500);
    EXPECT_GT(job.quality(), 0.95) << job.split.batch_size;
    ASSERT_GE(job.changes.size(), 4);
    EXPECT_THAT(job.changes[0].decision.reason, HasSubstr("to measure"));
    EXPECT_GT(job.changes[2].decision.predicted_gain, 0.05);
    for (const auto& change : job.changes)
      EXPECT_LE(change.decision.split.batch_size, 2 * change.from);
  }
}

TEST(Controller, HoldsStillOnAFlatOptimumDespiteTimingNoise) {
  for (std::uint32_t seed = 0; seed < 5; ++seed) {
    // Within 5% of the best from about 150 to 700.
    Simulation job({.fixed_seconds = 0.001, .sync_seconds = 0.001, .noise_scale = 2500}, seed);
    job.run(600);
    job.changes.clear();
    job.run(5000);
    EXPECT_TRUE(job.changes.empty()) << job.changes[0].decision.reason;
    EXPECT_GT(job.quality(), 0.95);
  }
}

TEST(Controller, SoonStopsExploringWhenItStartsOnAFlatOptimum) {
  for (std::uint32_t seed = 0; seed < 10; ++seed) {
    World world{.fixed_seconds = 0.001, .sync_seconds = 0.001, .noise_scale = 2500};
    world.limits.min_batch_size = 256;
    Simulation job(world, seed);
    job.run(2000);
    ASSERT_FALSE(job.changes.empty());
    EXPECT_GT(job.share_of_hindsight(), 0.97);
    EXPECT_LT(job.changes.back().step, 200);
  }
}

// Like the Fashion-MNIST example: best near 100, and a batch of 32 achieves 83% of that.
constexpr World kSmallModel{
    .fixed_seconds = 1.2e-4, .sample_seconds = 1.6e-5, .sync_seconds = 5e-5, .noise_scale = 500};

TEST(Controller, StaysNearTheOptimumWhileTheMachinesSpeedJumpsAbout) {
  for (std::uint32_t seed = 0; seed < 40; ++seed) {
    Simulation job(kSmallModel, seed);
    std::mt19937 random(seed);
    double quality = 0;
    constexpr int kSpells = 40;
    for (int spell = 0; spell < kSpells; ++spell) {
      job.world.slowness = std::uniform_real_distribution(1.0, 1.8)(random);
      job.run(std::uniform_int_distribution(20, 200)(random));
      quality += job.quality() / kSpells;
    }
    EXPECT_GT(quality, 0.93) << seed;
    EXPECT_LT(job.changes.size(), 25) << seed;
  }
}

TEST(Controller, GivesASecondChanceToASizeWhoseFirstStepsWereSlow) {
  Simulation job(kSmallModel);
  job.world.cold_slowness = 1.6;
  job.run(1000);
  EXPECT_GT(job.quality(), 0.95) << job.split.batch_size;
}

TEST(Controller, CorrectsTheSlowFirstStepsOfASizeThatItKeeps) {
  Simulation job({.cold_slowness = 1.5, .replicas = 1});
  job.run(3000);
  EXPECT_GT(job.quality(), 0.95) << job.split.batch_size;
}

TEST(Controller, CountsWorkThatIsDoneInOnlySomeStepsOrBetweenThem) {
  for (const int period : {1, 2, 5, 18, 20, 50, 200}) {
    for (const bool between : {false, true}) {
      Simulation job({.chore_seconds = 0.3,
                      .chore_period = period,
                      .chore_between_steps = between,
                      .replicas = 1 + period % 2});
      job.run(700);
      EXPECT_GT(job.quality(), 0.95) << period << ": " << job.split.batch_size;
    }
  }
}

TEST(Controller, RemembersRareWorkThroughLaunchesTooShortToSeeItTwice) {
  Simulation job({.chore_seconds = 0.3, .chore_period = 50});
  for (int launch = 0; launch < 20; ++launch) {
    job.run(43);
    job.restart();
  }
  EXPECT_GT(job.quality(), 0.95) << job.split.batch_size;
}

TEST(Controller, IgnoresAStallThatDoesNotRecur) {
  Simulation job({});
  job.run(300);
  job.stall(600);
  job.run(1500);
  EXPECT_GT(job.quality(), 0.97) << job.split.batch_size;
}

TEST(Controller, DoesNotLetAStallChangeWhatItMakesOfRecurringWork) {
  const auto batch_after = [](double stall) {
    Simulation job({.shard_seconds = 0.002, .shard_samples = 2000});
    job.run(300);
    job.stall(stall);
    job.run(100);
    job.restart();
    job.run(3000);
    return job.split.batch_size;
  };
  EXPECT_LE(batch_after(6000), batch_after(0));
}

TEST(Controller, MovesWithinThirtySlowStepsOnOneReplica) {
  Simulation job({.fixed_seconds = 1, .replicas = 1});
  job.run(30);
  EXPECT_EQ(job.split.batch_size, 64);
}

TEST(Controller, LosesLittleToRecurringSlowSpells) {
  constexpr int kSeeds = 8;
  double share = 0;
  for (std::uint32_t seed = 0; seed < kSeeds; ++seed) {
    Simulation job({}, seed);
    for (int spell = 0; spell < 20; ++spell) {
      job.world.slowness = spell % 2 == 0 ? 1 : 2.5;
      job.run(300);
    }
    share += job.share_of_hindsight() / kSeeds;
  }
  EXPECT_GT(share, 0.95);
}

TEST(Controller, TimesASizeAgainOnlyWithinTheCapAndAFactorOfTwo) {
  const ThroughputModel model({.alpha_c = 0.001, .beta_c = 1e-4, .alpha_r = 0.001});
  const auto tried = [&](std::int64_t doubted, std::optional<std::int64_t> cap) {
    Situation situation{{}, {1, 2}, {32, 32, 65536, cap}, {1, 50}, {256, 1}, {{doubted, 1.0}}};
    for (const std::int64_t local : {32, 64, 128, 256, 512})
      situation.profile[{1, 2, local}].optim_count = 100;
    return decide(situation, model).value_or(Decision()).split.batch_size;
  };
  EXPECT_EQ(tried(64, {}), 128);
  EXPECT_EQ(tried(256, {}), 512);
  EXPECT_EQ(tried(32, {}), 0);
  EXPECT_EQ(tried(512, {}), 0);
  EXPECT_EQ(tried(256, 128), 0);
}

TEST(Controller, PrefersTheLargerOfTwoSizesThatTieAtTodaysNoise) {
  // 512 and 768 tie at a noise scale of 512 × 768 × 1e-5 ÷ 0.008.
  const ThroughputModel model({.alpha_c = 0.008, .beta_c = 1e-5});
  const auto next = [&](std::int64_t current) {
    Situation situation{{}, {1, 1}, {32, 32, 768}, {1, 491.52 / 32}, {current, 1}};
    for (const std::int64_t local : {256, 512, 768})
      situation.profile[{1, 1, local}].optim_count = 100;
    return decide(situation, model).value_or(Decision{situation.current}).split.batch_size;
  };
  EXPECT_EQ(next(512), 768);
  EXPECT_EQ(next(768), 768);
}

TEST(Controller, GoesByTheOtherRowsWhenNoStepIsTimed) {
  Simulation job({});
  job.run(500);
  job.world.timed = false;
  job.restart();
  job.world.noise_scale = 30;
  job.run(500);
  EXPECT_GT(job.quality(), 0.94);
}

TEST(Controller, FindsTheNewOptimumWhenTheNetworkSlowsDown) {
  for (const bool restart : {false, true}) {
    Simulation job(kSmallModel);
    job.run(2000);
    job.world.sync_seconds *= 60;
    ASSERT_LT(job.quality(), 0.8);
    if (restart) job.restart();
    job.run(2000);
    EXPECT_GT(job.quality(), 0.94) << job.split.batch_size << (restart ? " after a restart" : "");
    for (int launch = 0; launch < 5; ++launch) {
      job.restart();
      EXPECT_GT(job.quality(), 0.94) << "a restart brought the old timings back";
      job.run(30);
    }
  }
}

TEST(Controller, FollowsTheNoiseScaleUpAndDown) {
  Simulation job({.noise_scale = 100});
  for (const double noise_scale : {100, 20000, 30}) {
    job.world.noise_scale = noise_scale;
    job.run(600);
    EXPECT_GT(job.quality(), 0.94) << noise_scale;
  }
}

TEST(Controller, DoesNotEvenTryALargerBatchWhenGradientsAreExact) {
  Simulation job({.noise_scale = 0.5});
  job.run(500);
  EXPECT_TRUE(job.changes.empty());
}

TEST(Controller, AccumulatesUnderACapWhenSynchronisingIsDear) {
  Simulation job({.sync_seconds = 0.2, .limits = {32, 32, 65536, 20}});
  job.run(600);
  EXPECT_GT(job.split.micro_batches, 4);
  EXPECT_GT(job.quality(), 0.93);
  for (const auto& change : job.changes) EXPECT_LE(change.decision.split.local_bsz(2), 20);
}

TEST(Controller, NeverAccumulatesWithoutACap) {
  Simulation job({.fixed_seconds = 1e-4, .wait_share = 1});
  job.world.replicas = 1;
  job.restart();
  job.run(300);
  job.world.replicas = 2;
  job.restart();
  job.run(600);
  ASSERT_FALSE(job.changes.empty());
  for (const auto& change : job.changes) EXPECT_EQ(change.decision.split.micro_batches, 1);
}

TEST(Controller, StaysWithinTheLimits) {
  Simulation job({.limits = {32, 32, 100}});
  job.run(500);
  EXPECT_EQ(job.split.batch_size, 100);
}

TEST(Controller, AdaptsEvenIfEveryLaunchIsOnlyAFewStepsLong) {
  Simulation job({});
  for (int launch = 0; launch < 100; ++launch) {
    job.run(3);
    job.restart();
  }
  EXPECT_GT(job.quality(), 0.93) << job.split.batch_size;
}

TEST(Controller, DoesNotKeepDoublingThroughLaunchesThatMeasureNothing) {
  Simulation job({});
  job.run(10);
  for (int launch = 0; launch < 5; ++launch) job.restart();
  EXPECT_EQ(job.split.batch_size, 64);
}

TEST(Controller, WaitsWhileTheGradientIsLostInItsNoise) {
  Simulation job({.grad_sqr = -0.1});
  job.run(200);
  EXPECT_TRUE(job.changes.empty());
}

TEST(Controller, DecidesAtOnceAfterARestartOnMoreReplicas) {
  Simulation job({});
  job.run(500);
  const std::int64_t before = job.split.batch_size;
  job.world.replicas = 16;
  job.restart();
  EXPECT_GT(job.split.batch_size, before);
  EXPECT_LE(job.split.batch_size, 2 * before);
}

}  // namespace
}  // namespace limber::test
