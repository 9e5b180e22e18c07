// The batch controller's decisions, on a simulated job with a simulated clock.

#include <gmock/gmock.h>

#include <cmath>
#include <random>

#include "batch/batch_controller.hpp"
#include "limber/metrics/step_profiler.hpp"

namespace limber::test {
namespace {

using testing::HasSubstr;

struct World {
  double fixed_seconds = 0.010;
  double sample_seconds = 0.0001;
  double sync_seconds = 0.005;
  double wait_share = 0;      // of the last micro-batch's compute, spent waiting for other ranks
  double noise_scale = 3000;  // in samples
  double grad_sqr = 1;        // as estimated
  double jitter = 0.03;
  double chore_seconds = 0;  // for each step, but done all at once in every `chore_period`-th
  int chore_period = 1;
  int noise_period = 1;  // the steps for one estimate of the noise
  bool timed = true;
  double slowness = 1;       // of the whole machine
  double cold_slowness = 1;  // of the first 30 steps at a larger size than ever before
  int replicas = 2;
  BatchLimits limits{32, 32, 65536};
};

class Simulation {
 public:
  struct Change {
    std::int64_t step;
    std::int64_t from;
    Decision decision;
  };

  explicit Simulation(World initial, std::uint32_t seed = 0) : world(initial), random_(seed) {
    loader_.reference_batch_size = world.limits.reference_batch_size;
    split =
        split_under(world.limits.min_batch_size, world.replicas, world.limits.max_local_batch_size);
    restart();
  }

  void restart() {
    record_ = decode_job_record(encode_job_record(record_));
    controller_.emplace(Allocation{1, world.replicas}, world.limits, record_, loader_, Logger(),
                        std::launch::deferred);
    split = split_under(split.batch_size, world.replicas, world.limits.max_local_batch_size);
    apply(controller_->decide_now(split));
  }

  void run(int steps) {
    StepProfiler profiler(record_.profile, 1, world.replicas);
    for (int i = 0; i < steps; ++i, ++step_) {
      for (std::int64_t micro = 1; micro <= split.micro_batches; ++micro) {
        const bool last = micro == split.micro_batches;
        const double jitter = std::exp(world.jitter * std::normal_distribution<>()(random_)) *
                              world.slowness * (step_ < cold_until_ ? world.cold_slowness : 1);
        profiler.start(split.local_bsz(world.replicas), now_);
        profiler.add_sync_time(jitter * sync_time());
        now_ += std::chrono::duration_cast<Clock::duration>(
            Seconds(jitter * (compute_time(split) + (last ? sync_time() + chore_time() : 0))));
        if (world.timed)
          profiler.commit(last ? StepKind::kOptimizer : StepKind::kAccumulation, now_);
      }
      loader_.noise = {world.grad_sqr, world.noise_scale, 1, (step_ + 1) / world.noise_period};
      controller_->observe(split, std::nullopt, now_);
      apply(controller_->take_decision());
    }
  }

  // The true goodput of the current batch, as a fraction of the best batch's.
  [[nodiscard]] double quality() const {
    double best = 0;
    for (std::int64_t size = world.limits.min_batch_size; size <= world.limits.max_batch_size;
         size += 2) {
      best = std::max(
          best, goodput(split_under(size, world.replicas, world.limits.max_local_batch_size)));
    }
    return goodput(split) / best;
  }

  World world;
  Split split;
  std::vector<Change> changes;

 private:
  [[nodiscard]] double sync_time() const {
    return world.replicas > 1 ? world.sync_seconds + world.wait_share * compute_time(split) : 0;
  }
  [[nodiscard]] double chore_time() const {
    return step_ % world.chore_period == 0 ? world.chore_period * world.chore_seconds : 0;
  }
  [[nodiscard]] double compute_time(Split plan) const {
    return world.fixed_seconds +
           world.sample_seconds * static_cast<double>(plan.local_bsz(world.replicas));
  }
  [[nodiscard]] double goodput(Split plan) const {
    const auto size = static_cast<double>(plan.batch_size);
    return size / (size + world.noise_scale) /
           (static_cast<double>(plan.micro_batches) * compute_time(plan) + sync_time() +
            world.chore_seconds);
  }
  void apply(const std::optional<Decision>& decision) {
    if (!decision) return;
    changes.push_back({step_, split.batch_size, *decision});
    split = decision->split;
    cold_until_ = split.batch_size > largest_ ? step_ + 30 : 0;
    largest_ = std::max(largest_, split.batch_size);
  }

  std::mt19937 random_;
  Clock::time_point now_;
  std::int64_t step_ = 0;
  std::int64_t cold_until_ = 0;
  std::int64_t largest_ = 0;
  JobRecord record_;
  LoaderRecord loader_;
  std::optional<BatchController> controller_;
};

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

TEST(Controller, ExploresAtMostTwiceWhenItStartsOnAFlatOptimum) {
  for (std::uint32_t seed = 0; seed < 10; ++seed) {
    World world{.fixed_seconds = 0.001, .sync_seconds = 0.001, .noise_scale = 2500};
    world.limits.min_batch_size = 256;
    Simulation job(world, seed);
    job.run(2000);
    ASSERT_FALSE(job.changes.empty());
    EXPECT_LE(job.changes.size(), 4);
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
  job.world.noise_period = 9;
  job.run(3000);
  EXPECT_GT(job.quality(), 0.95) << job.split.batch_size;
}

TEST(Controller, CountsWorkThatIsDoneInOnlySomeSteps) {
  for (const int period : {2, 5, 10, 16}) {
    Simulation job({.chore_seconds = 0.1, .chore_period = period});
    job.run(2000);
    EXPECT_GT(job.quality(), 0.94) << period << ": " << job.split.batch_size;
  }
}

TEST(Controller, LearnsToIgnoreRecurringSlowSpells) {
  Simulation job({});
  for (int spell = 0; spell < 20; ++spell) {
    if (spell == 10) job.changes.clear();
    job.world.slowness = spell % 2 == 0 ? 1 : 2.5;
    job.run(300);
  }
  EXPECT_LE(job.changes.size(), 4);
  EXPECT_GT(job.quality(), 0.94);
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
