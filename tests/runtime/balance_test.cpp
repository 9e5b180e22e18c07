// Unequal replicas: first on simulated times, then in real jobs, each of which trains until its
// shares have moved, however long that takes.

#include <csignal>
#include <new>

#include "runtime/fixture.hpp"
#include "runtime/simulated_replicas.hpp"
#include "support/unequal_replicas.hpp"

namespace limber::test {
namespace {

using testing::ContainsRegex;

auto one_slower(double factor, double overhead = 0) {
  return [=](int rank, std::int64_t /*step*/) {
    return ReplicaCost{rank == 1 ? factor : 1, overhead};
  };
}

// Over a few seeds.
double time_against_best(const SimulatedReplicas& replicas) {
  double seconds = 0;
  double best = 0;
  for (const unsigned seed : {1, 2, 3}) {
    const SimulatedReplicas::Outcome outcome = replicas.run(seed);
    seconds += outcome.seconds;
    best += outcome.best_seconds;
  }
  return seconds / best;
}

TEST(Shares, FollowSpeedAndAccumulateOnlyWhereThatPays) {
  const Split split{60, 1};
  using Costs = std::vector<ReplicaCost>;
  EXPECT_EQ(fastest_shares(Costs{{1}, {2}}, split, {}), (Shares{{40, 1}, {20, 1}}));
  EXPECT_EQ(fastest_shares(Costs{{1}, {2}}, split, 30), (Shares{{40, 2}, {20, 1}}));
  EXPECT_EQ(fastest_shares(Costs{{1, 100}, {1.2, 100}}, split, 30), (Shares{{30, 1}, {30, 1}}));
  EXPECT_EQ(fastest_shares(Costs{{1, 0, 20}, {1}}, split, {}), (Shares{{20, 1}, {40, 1}}));
  EXPECT_EQ(fastest_shares(Costs{{1}, {1000}}, split, {}), (Shares{{58, 1}, {2, 1}}));
}

void expect_to_tile(const Shares& shares, std::int64_t samples, std::int64_t cap) {
  std::int64_t next = 0;
  for (int rank = 0; rank < std::ssize(shares); ++rank) {
    StepLayout layout{{samples, 1}, rank, static_cast<int>(shares.size())};
    layout.take_shares(shares);
    for (std::int64_t number = 0; number < layout.micro_batches(); ++number) {
      const Range range = layout.micro_batch(number).range;
      ASSERT_EQ(range.offset, std::exchange(next, next + range.size));
      ASSERT_TRUE(range.size >= 1 && range.size <= cap) << range.size;
    }
  }
  EXPECT_EQ(next, samples);
}

TEST(Shares, TileAnyStepUnderTheCap) {
  std::mt19937 random(1);
  std::lognormal_distribution spread(0.0, 2.0);
  for (int round = 0; round < 500; ++round) {
    std::vector<ReplicaCost> costs(2 + random() % 6);
    for (ReplicaCost& cost : costs) cost = {spread(random), spread(random), spread(random)};
    const std::int64_t batch_size = std::ssize(costs) + static_cast<std::int64_t>(random() % 100);
    const auto cap = static_cast<std::int64_t>(1 + random() % 40);
    const Split split = split_under(batch_size, static_cast<int>(costs.size()), cap);
    if (least_share(split, static_cast<int>(costs.size())) == 0) continue;
    const Plan plan{split, fastest_shares(costs, split, cap)};
    expect_to_tile(plan.shares, batch_size, cap);
    const auto samples = 1 + static_cast<std::int64_t>(random() % batch_size);
    const Shares shortened = shortened_shares(plan, samples);
    if (!shortened.empty()) expect_to_tile(shortened, samples, cap);
  }
}

TEST(Balancer, ComesCloseToTheBestShares) {
  EXPECT_LT(time_against_best({.cost = one_slower(2)}), 1.02);
  EXPECT_LT(time_against_best({.cost = one_slower(1.1)}), 1.02);
  EXPECT_LT(time_against_best({.replicas = 8, .cost = one_slower(2), .jitter = 0.2}), 1.05);
  EXPECT_LT(time_against_best({.batch_size = 16, .cap = 1, .cost = one_slower(2, 1)}), 1.02);
}

TEST(Balancer, LearnsWhatAnotherMicroBatchCosts) {
  EXPECT_LT(time_against_best({.cap = 128, .cost = one_slower(1.3, 100)}), 1.01);
  EXPECT_LT(time_against_best({.cap = 128, .cost = one_slower(2, 100)}), 1.02);
}

TEST(Balancer, FollowsSpeedsThatSwapRecoverOrDrift) {
  const auto swapping = [](int rank, std::int64_t step) {
    return ReplicaCost{(step / 250 + rank) % 2 == 1 ? 2.0 : 1.0, 5};
  };
  const auto recovering = [](int rank, std::int64_t step) {
    return ReplicaCost{rank == 1 && step / 250 % 2 == 0 ? 2.0 : 1.0, 5};
  };
  const auto drifting = [](int rank, std::int64_t step) {
    return ReplicaCost{1 + static_cast<double>(rank * step) / 500, 5};
  };
  EXPECT_LT(time_against_best({.cost = swapping}), 1.07);
  EXPECT_LT(time_against_best({.cost = recovering}), 1.04);
  EXPECT_LT(time_against_best({.cost = drifting}), 1.03);
}

TEST(Balancer, AnswersALargeChangeSoonThoughSlowSpellsHaveMisledIt) {
  const auto swapping = [](int rank, std::int64_t step) {
    return ReplicaCost{(step / 250 + rank) % 2 == 1 ? 4.0 : 1.0, 5};
  };
  const SimulatedReplicas replicas{
      .steps = 2000, .cost = swapping, .spell_chance = 0.01, .spell_steps = 4};
  EXPECT_LT(time_against_best(replicas), 1.25);
}

TEST(Balancer, CostsEqualReplicasLittleThroughJitterAndSlowSpells) {
  EXPECT_LT(time_against_best({.jitter = 0.2}), 1.005);
  EXPECT_LT(time_against_best({.replicas = 8, .jitter = 0.1}), 1.005);
  for (const double steps : {3, 8, 15}) {
    EXPECT_LT(time_against_best({.spell_chance = 0.02, .spell_steps = steps}), 1.02) << steps;
  }
}

using Balance = JobTest;

// The ledger on unequal replicas, which calls `then` in every update that finds them balanced.
LedgerOptions unequal_ledger(LoaderOptions loader,
                             const std::function<void(const Moment&, UnequalReplicas&)>& then) {
  loader.balance_replicas = true;
  LedgerOptions options{.samples = 403, .epochs = 1'000'000, .loader = loader};
  options.at = [then, replicas = UnequalReplicas()](const Moment& moment) mutable {
    if (moment.place == Place::kBackward) replicas.work(moment.job, *moment.step);
    if (moment.place == Place::kUpdate && replicas.balanced(moment.job, *moment.step)) {
      then(moment, replicas);
    }
  };
  return options;
}

// Adds a hook, which runs first.
LedgerOptions with(LedgerOptions options, const std::function<void(const Moment&)>& hook) {
  options.at = [hook, rest = options.at](const Moment& moment) {
    hook(moment);
    rest(moment);
  };
  return options;
}

// At an epoch's end, so that the ledger's audit holds.
LedgerOptions finishing_when(const bool& done, const LedgerOptions& options) {
  return with(options, [&done](const Moment& moment) {
    if (moment.place == Place::kEpochEnd && done) moment.job.finish("balanced");
  });
}

TEST_F(Balance, CountsEverySampleOnceThroughAStopAResizeAndAChangeOfSpeed) {
  const LoaderOptions loader{.batch_size = 36, .max_local_batch_size = 5, .prefetch_threads = 2};
  const auto under_cap = [](const Moment& moment) {
    if (moment.place != Place::kBackward) return;
    EXPECT_LE(moment.step->size(), 5);
  };
  const auto stop = [](const Moment&, UnequalReplicas&) { std::raise(SIGTERM); };
  ASSERT_TRUE(launch(3, 143, with(unequal_ledger(loader, stop), under_cap)));
  EXPECT_THAT(output, HasSubstr("shares of \"train\" 12+12+12 -> "));

  bool done = false;
  const auto swap = [&done](const Moment&, UnequalReplicas& replicas) {
    done = std::exchange(replicas.slow_rank, 0) == 0;
  };
  ASSERT_TRUE(launch(2, 0, finishing_when(done, with(unequal_ledger(loader, swap), under_cap))));
  EXPECT_THAT(output, HasSubstr("audited"));
  // The profile knows only the plan's even micro-batches, whatever rank 0 had.
  for (const auto& [key, row] : saved().profile) {
    EXPECT_EQ(key.local_bsz, key.num_replicas == 3 ? 4 : 5);
    EXPECT_EQ(row.accum_count, row.optim_count * (key.num_replicas == 3 ? 2 : 3));
  }
}

// Prints a digest of every sample's step, place and seed, after some passes and once balanced.
void print_order(Job& job, int passes) {
  const Indices data{1003};
  limber::DataLoader loader(job, "train", data, {.batch_size = 96, .balance_replicas = true});
  Gradients gradients(job, 1);
  UnequalReplicas replicas;
  std::int64_t digest = 0;
  bool uneven = job.replicas() == 1;
  for (const int epoch : job.epochs(1'000'000)) {
    const bool last = uneven && epoch + 1 >= passes;
    for (auto& step : loader) {
      replicas.work(job, step);
      for (std::int64_t i = 0; i < step.size(); ++i) {
        const std::string place = fmt::format("{} {} {} {}", step.number(), step.offset() + i,
                                              step.batch().indices[i], step.batch().seeds[i]);
        digest += static_cast<std::uint32_t>(std::hash<std::string>()(place));
      }
      if (step.reduce(gradients) && replicas.balanced(job, step)) uneven = true;
    }
    if (!last) continue;
    job.log("passes {} digest {}", epoch + 1, job.group().allreduce(digest));
    job.finish("balanced");
  }
}

TEST_F(Balance, TakesTheSamplesInTheOrderOfOneReplica) {
  ASSERT_TRUE(launch(3, 0, [](Job& job) { print_order(job, 1); }));
  const std::string balanced = printed_after("passes ").at(0);
  start_another_job();
  ASSERT_TRUE(launch(1, 0, [&](Job& job) { print_order(job, std::stoi(balanced)); }));
  EXPECT_THAT(printed_after("passes "), ElementsAre(balanced));
}

// Sample i's gradient is 1 in element i and in the last, so that the squared norm and the variance
// both come out as 1 in every step.
void train_on_stream(Job& job) {
  constexpr std::int64_t kBatch = 30;
  StepDriver driver(job, "stream",
                    {.batch_size = kBatch, .max_local_batch_size = 7, .balance_replicas = true});
  Gradients gradients(job, kBatch + 1);
  UnequalReplicas replicas;
  for (std::int64_t balanced = 0; balanced < kBatch && driver.begin_step();) {
    const std::int64_t count = kBatch - balanced;  // in the end, every length of a short step
    for (Step& step : driver.micro_batches(count)) {
      replicas.work(job, step);
      std::ranges::fill(gradients.span().subspan(step.offset(), step.size()),
                        1 / static_cast<float>(step.size()));
      gradients.span().back() = 1;
      // The fast ranks wait here, and must not look slow for it.
      const bool moved = step.is_last() && replicas.balanced(job, step);
      if (!step.reduce(gradients)) continue;
      for (std::int64_t i = 0; i < kBatch; ++i) {
        ASSERT_NEAR(gradients.span()[i], i < count ? 1 / static_cast<double>(count) : 0, 1e-6);
      }
      if (moved || balanced > 0) ++balanced;
    }
  }
  driver.end_pass();
}

TEST_F(Balance, KeepsAStreamsMeanAndNoiseExactInStepsOfEveryLength) {
  ASSERT_TRUE(launch(3, 0, train_on_stream));
  const NoiseRecord noise = saved().loaders.at("stream").noise;
  EXPECT_NEAR(noise.grad_sqr(), 1, 1e-4);
  EXPECT_NEAR(noise.grad_var(1), 1, 1e-4);
}

struct SlowDisk {
  [[nodiscard]] static std::int64_t size() { return 1'000'000'000; }
  [[nodiscard]] std::int64_t fetch(std::span<const std::int64_t> indices) const {
    std::this_thread::sleep_for(4 * replicas.time_for(job, std::ssize(indices)));
    return 0;
  }

  const Job& job;
  const UnequalReplicas& replicas;
};

TEST_F(Balance, SparesARankWhosePrefetchersAreSlowAndTellsTheNextLoader) {
  ASSERT_TRUE(launch(2, 0, [](Job& job) {
    UnequalReplicas replicas;
    const SlowDisk data{job, replicas};
    Gradients gradients(job, 1);
    LoaderOptions options{.batch_size = 32, .prefetch_threads = 4};
    options.balance_replicas = true;
    for (const std::string name : {"first", "second"}) {
      DataLoader train(job, name, data, options);
      for (auto& step : train) {
        replicas.count(step);
        ASSERT_TRUE(step.reduce(gradients));
        if (replicas.balanced(job, step)) break;
        ASSERT_EQ(name, "first");
      }
    }
  }));
}

TEST_F(Balance, GoesAlongWithAnAdaptiveBatch) {
  bool done = false;
  const auto at_largest = [&done](const Moment& moment, UnequalReplicas&) {
    done = done || moment.step->batch_size() == 48;
  };
  // A fixed cost and pure noise make the largest batch the best.
  const auto favour_large = [](const Moment& moment) {
    if (moment.place == Place::kUpdate) std::this_thread::sleep_for(std::chrono::milliseconds(3));
    if (moment.place != Place::kBackward) return;
    moment.gradient[moment.step->seed() % 37] += moment.step->seed() / 37 % 2 == 0 ? 1e3F : -1e3F;
  };
  const LedgerOptions options =
      unequal_ledger({.batch_size = 24, .max_batch_size = 48}, at_largest);
  ASSERT_TRUE(launch(2, 0, finishing_when(done, with(options, favour_large))));
  EXPECT_THAT(output, HasSubstr("batch size of \"train\" 24 -> 48"));
}

TEST_F(Balance, AccumulatesAShareThatRanOutOfMemory) {
  bool done = false;
  const auto note = [&done](const Moment&, UnequalReplicas&) { done = true; };
  const LedgerOptions options = with(
      finishing_when(done, unequal_ledger({.batch_size = 32}, note)), [](const Moment& moment) {
        if (moment.place == Place::kBackward && moment.step->size() > 16) throw std::bad_alloc();
      });
  ASSERT_TRUE(launch(2, 75, options));
  EXPECT_THAT(output, ContainsRegex("at a local batch of (1[7-9]|[23][0-9]), .* at most 16"));
  ASSERT_TRUE(launch(2, 0, options));
}

TEST_F(Balance, NamesACollectiveThatIsCalledInEveryMicroBatch) {
  const auto in_each = [](const Moment& moment) {
    if (moment.place == Place::kBackward) moment.job.group().barrier();
  };
  const LedgerOptions options = with(
      unequal_ledger({.batch_size = 16, .max_local_batch_size = 4}, [](auto&&...) {}), in_each);
  ASSERT_TRUE(launch(2, 1, [&](Job& job) { train_ledger(job, options); },
                     {{"LIMBER_TIMEOUT_COLLECTIVE", "2"}}));
  EXPECT_THAT(output, HasSubstr("ranks called different collectives"));
  EXPECT_THAT(output, HasSubstr("balance_replicas gives ranks different numbers of micro-batches"));
}

TEST_F(Balance, IsForAllRanksOrNoneAndChangesNothingOnOne) {
  ASSERT_TRUE(launch(2, 2, [](Job& job) {
    const StepDriver driver(job, "train", {.batch_size = 8, .balance_replicas = job.rank() == 0});
  }));
  EXPECT_THAT(output, HasSubstr("balance_replicas"));

  std::vector<std::string> hashes;
  for (const bool balance : {false, true}) {
    start_another_job();
    ASSERT_TRUE(launch(1, 0, {.loader = {.batch_size = 64, .balance_replicas = balance}}));
    hashes.push_back(printed_after("weights_hash").at(0));
  }
  EXPECT_EQ(hashes[0], hashes[1]);
}

}  // namespace
}  // namespace limber::test
