// Passes that steps_per_epoch cuts, and datasets that grow.

#include <fmt/ranges.h>

#include <algorithm>
#include <csignal>
#include <numeric>
#include <set>

#include "runtime/fixture.hpp"

namespace limber::test {
namespace {

using Sizes = std::vector<std::int64_t>;

/// A trainer that remembers every sample of every step, in the order of the global batch.
struct Diarist {
  LoaderOptions options;
  int epochs = 1;
  bool effective = false;
  /// Asked before the loader is made, and before each epoch and step.
  std::function<std::int64_t(Job&)> size;
  /// In each launch, a rank gets SIGTERM in the last of so many steps.
  std::int64_t stop_after = 0;
  /// Of the orders that the samples must form. The last may be unfinished.
  Sizes orders;

  void operator()(Job& job) const {
    Indices data{size(job)};
    Sizes seen;
    std::vector<std::uint64_t> seeds;
    const auto saved_seen = job.track("seen", seen);
    const auto saved_seeds = job.track("seeds", seeds);
    DataLoader train(job, "train", data, options);
    Gradients gradients(job, 64);
    const std::int64_t first = job.steps();
    std::vector<std::array<std::uint64_t, 3>> own;
    for (const int epoch : effective ? job.effective_epochs(epochs) : job.epochs(epochs)) {
      data.count = size(job);
      for (auto& step : train) {
        for (std::int64_t i = 0; i < step.size() && !step.is_padding(); ++i) {
          own.push_back({static_cast<std::uint64_t>(step.offset() + i),
                         static_cast<std::uint64_t>(step.batch().indices[i]),
                         step.batch().seeds[i]});
        }
        gradients.span()[0] = 0.1F;  // under much noise, so that a larger batch pays
        gradients.span()[1 + step.seed() % 63] = step.seed() / 63 % 2 == 0 ? 1 : -1;
        if (step.number() == first + stop_after && job.rank() == 0) std::raise(SIGTERM);
        if (!step.reduce(gradients)) continue;
        seen.resize(job.samples() + step.batch_size());
        seeds.resize(seen.size());
        for (const auto& samples : job.group().allgather(std::exchange(own, {}))) {
          for (const auto& [offset, index, seed] : samples) {
            seen.at(job.samples() + offset) = static_cast<std::int64_t>(index);
            seeds.at(job.samples() + offset) = seed;
          }
        }
        step.commit();
        if (options.prefetch_threads == 0) data.count = size(job);
      }
      job.once("log", [&] { job.log("epoch {} ended at {}", epoch, job.samples()); });
    }
    audit(seen);
    EXPECT_EQ(std::set(seeds.begin(), seeds.end()).size(), seeds.size());
    job.log("saw {}", fmt::join(seen, " "));
    job.log("seeds {}", fmt::join(seeds, " "));
    job.log("totals {} {} {:.0f}", job.steps(), job.samples(), job.progress());
  }

  void audit(std::span<const std::int64_t> seen) const {
    for (std::size_t order = 0; !seen.empty(); ++order) {
      const std::int64_t whole = orders[std::min(order, orders.size() - 1)];
      const auto part = seen.first(std::min(whole, std::ssize(seen)));
      const std::set distinct(part.begin(), part.end());
      EXPECT_EQ(distinct.size(), part.size()) << "in order " << order;
      EXPECT_LT(*distinct.rbegin(), whole) << "in order " << order;
      seen = seen.subspan(part.size());
    }
  }
};

auto always(std::int64_t size) {
  return [size](Job& /*job*/) { return size; };
}

class Orders : public JobTest {
 protected:
  /// What it prints at its end, in a new job whose launches stop after so many steps, on 1, 2 and 3
  /// replicas in turn.
  std::string ending(Diarist trainer, std::int64_t stop_after = 0) {
    start_another_job();
    trainer.stop_after = stop_after;
    int launches = 0;
    while (!launch(stop_after == 0 ? 2 : 1 + launches % 3, 0, trainer)) {
      if (++launches == 200 || printed_after("stopped after").empty()) return output;
    }
    EXPECT_EQ(launches > 0, stop_after > 0);
    return printed_after("saw ").at(0) + '\n' + printed_after("seeds ").at(0) + "\ntotals " +
           printed_after("totals ").at(0);
  }
};

TEST_F(Orders, APassOfSoManyStepsGoesOnThroughTheDataWhateverTheRestarts) {
  // A step spans two orders, ends with one, spans three, and never gets through the first.
  for (const auto& [size, threads] : {std::pair(23, 2), {12, 0}, {4, 1}, {5000, 1}}) {
    SCOPED_TRACE(size);
    const Diarist trainer{
        .options = {.batch_size = 6, .prefetch_threads = threads, .steps_per_epoch = 3},
        .epochs = 4,
        .size = always(size),
        .orders = {size}};
    const std::string unbroken = ending(trainer);
    EXPECT_THAT(unbroken, testing::EndsWith("totals 12 72 12"));
    EXPECT_THAT(printed_after(" ended at "), ElementsAre("18", "36", "54", "72"));
    EXPECT_EQ(ending(trainer, 2), unbroken);
  }
}

TEST_F(Orders, EachIsShuffledAnewUnlessNoneIs) {
  Diarist trainer{.options = {.batch_size = 3, .steps_per_epoch = 1},
                  .epochs = 4,
                  .size = always(6),
                  .orders = {6}};
  const std::string shuffled = ending(trainer);
  EXPECT_NE(shuffled.substr(0, 11), shuffled.substr(12, 11));
  trainer.options.shuffle = false;
  EXPECT_THAT(ending(trainer), testing::StartsWith("0 1 2 3 4 5 0 1 2 3 4 5\n"));
}

TEST_F(Orders, AnEffectiveEpochIsThatManyStepsOfProgressAsTheBatchAdapts) {
  const Diarist trainer{.options = {.batch_size = 4, .max_batch_size = 64, .steps_per_epoch = 500},
                        .epochs = 8,
                        .effective = true,
                        .size = always(333),
                        .orders = {333}};
  EXPECT_THAT(ending(trainer, 150), HasSubstr("totals "));
  EXPECT_THAT(saved().progress, testing::AllOf(testing::Ge(4000), testing::Lt(4016)));
  EXPECT_GT(saved().loaders.at("train").batch_size, 4);
}

TEST_F(Orders, StepsPerEpochMayBeSetOrChangedInTheMiddleOfAPass) {
  Diarist trainer{.options = {.batch_size = 5},
                  .epochs = 3,
                  .size = always(33),
                  .stop_after = 3,
                  .orders = {33}};
  ASSERT_TRUE(launch(2, 143, trainer));
  trainer.options.steps_per_epoch = 8;
  ASSERT_TRUE(launch(1, 143, trainer));
  trainer.stop_after = 0;
  trainer.options.steps_per_epoch.reset();
  ASSERT_TRUE(launch(1, 2, trainer));
  EXPECT_THAT(output, HasSubstr("must stay set until the pass has ended"));
  trainer.options.steps_per_epoch = 2;
  ASSERT_TRUE(launch(3, 0, trainer));
  EXPECT_THAT(printed_after(" ended at "), ElementsAre("30", "40", "50"));
}

TEST_F(Orders, APassThatIsAlreadyLongerThanStepsPerEpochEndsAndItsOrderGoesOn) {
  Diarist trainer{.options = {.batch_size = 5},
                  .epochs = 3,
                  .size = always(33),
                  .stop_after = 3,
                  .orders = {33}};
  ASSERT_TRUE(launch(2, 143, trainer));
  trainer.stop_after = 0;
  trainer.options.steps_per_epoch = 2;
  ASSERT_TRUE(launch(1, 0, trainer));
  EXPECT_THAT(printed_after(" ended at "), ElementsAre("15", "25", "35"));
}

TEST_F(Orders, LoadersThatAreMadeAgainOnTheWayToTheSavedPointChangeNothing) {
  const auto stopping_in = [](std::int64_t stop_at) {
    return [stop_at](Job& job) {
      Indices data{8};
      std::int64_t sum = 0;
      const auto saved_count = job.track("count", data.count);
      const auto saved_sum = job.track("sum", sum);
      Gradients gradients(job, 1);
      const auto pass = [&](std::optional<std::int64_t> steps) {
        DataLoader train(job, "train", data,
                         {.batch_size = 2, .steps_per_epoch = steps, .size_may_grow = true});
        for (auto& step : train) {
          if (step.number() == stop_at) job.request_stop();
          if (step.reduce(gradients)) sum = (31 * sum + step.indices()[0]) % 1'000'003;
        }
      };
      pass(std::nullopt);
      for ([[maybe_unused]] const int epoch : job.epochs(3)) {
        data.count += 3;
        pass(3);
      }
      job.log("sum {}", sum);
    };
  };
  ASSERT_TRUE(launch(1, 0, stopping_in(0)));
  const std::vector<std::string> unbroken = printed_after("sum ");
  start_another_job();
  for (const std::int64_t step : {5, 7, 9}) ASSERT_TRUE(launch(1, 143, stopping_in(step)));
  ASSERT_TRUE(launch(1, 0, stopping_in(0)));
  EXPECT_EQ(printed_after("sum "), unbroken);
}

TEST_F(Orders, AStreamsPassesAreCutTooAndMakeEffectiveEpochs) {
  const Trainer trainer = [](Job& job) {
    StepDriver driver(job, "stream", {.batch_size = 4, .steps_per_epoch = 2});
    Gradients gradients(job, 1);
    for (const int epoch : job.effective_epochs(3)) {
      while (const auto wanted = driver.begin_step()) {
        for (auto& step : driver.micro_batches(std::min<std::int64_t>(*wanted, 3))) {
          std::ignore = step.reduce(gradients);
        }
        if (job.steps() == 4) job.request_stop();
      }
      driver.end_pass();
      job.log("epoch {} ended at {}", epoch, job.samples());
    }
  };
  ASSERT_TRUE(launch(2, 143, trainer));
  ASSERT_TRUE(launch(1, 0, trainer));
  EXPECT_THAT(printed_after("epoch 1 ended at "), ElementsAre("16"));
  EXPECT_THAT(printed_after("epoch 2 ended at "), ElementsAre("24"));
  EXPECT_EQ(saved().step, 9);
}

TEST_F(Orders, AGrownDatasetIsTakenUpAtTheNextPassAndTrainsNoLonger) {
  for (const bool effective : {false, true}) {
    start_another_job();
    Diarist trainer{.options = {.batch_size = 5},
                    .epochs = 4,
                    .effective = effective,
                    .size = always(20),
                    .stop_after = 6,
                    .orders = {20, 20, 33}};
    ASSERT_TRUE(launch(2, 143, trainer));
    trainer.stop_after = 0;
    trainer.size = always(33);
    ASSERT_TRUE(launch(1, 2, trainer));
    EXPECT_THAT(output, HasSubstr("set size_may_grow"));
    trainer.options.size_may_grow = true;
    trainer.size = [](Job& job) { return 35 - job.rank(); };
    ASSERT_TRUE(launch(3, 0, trainer));
    EXPECT_THAT(printed_after(" ended at "), ElementsAre("40", "73", "106"));
  }
}

TEST_F(Orders, DataThatGrowsWhileTheJobRunsIsReadAlikeAfterARestart) {
  // Empty at set-up, and then smaller than a batch.
  Diarist trainer{.options = {.batch_size = 4, .prefetch_threads = 2, .size_may_grow = true},
                  .epochs = 4,
                  .orders = {3, 10, 17, 24}};
  trainer.size = [set_up = true](Job& job) mutable {
    return std::exchange(set_up, false) ? 0 : 3 + 7 * job.epoch();
  };
  std::string unbroken = ending(trainer);
  EXPECT_THAT(unbroken, HasSubstr("totals 15 54 "));
  EXPECT_EQ(ending(trainer, 2), unbroken);

  // Orders begin in steps 1, 3, 6 and 9, the second and the last in mid-step.
  trainer.options = {.batch_size = 4, .steps_per_epoch = 3, .size_may_grow = true};
  trainer.size = [](Job& job) { return 9 + job.steps(); };
  trainer.orders = {9, 11, 14, 17};
  unbroken = ending(trainer);
  EXPECT_THAT(unbroken, testing::EndsWith("totals 12 48 12"));
  EXPECT_EQ(ending(trainer, 1), unbroken);

  // The prefetchers had gone on into an order of the old size.
  trainer.options.prefetch_threads = 2;
  trainer.size = [](Job& job) { return 9 + 10 * job.epoch(); };
  trainer.orders = {9, 9, 19, 39};
  EXPECT_THAT(ending(trainer), testing::EndsWith("totals 12 48 12"));
}

TEST_F(Orders, AnAdaptiveBatchOutgrowsTheDatasetsFirstSize) {
  const Diarist trainer{.options = {.batch_size = 4, .max_batch_size = 64, .size_may_grow = true},
                        .epochs = 40,
                        .size = [](Job& job) { return job.epoch() == 0 ? 4 : 500; },
                        .orders = {4, 500}};
  ASSERT_TRUE(launch(2, 0, trainer));
  EXPECT_GT(saved().loaders.at("train").batch_size, 4);
}

TEST_F(Orders, ADatasetThatHasShrunkOnOneRankIsRefusedAndNothingIsLost) {
  Diarist trainer{.options = {.batch_size = 5, .size_may_grow = true},
                  .epochs = 2,
                  .size = always(20),
                  .stop_after = 2,
                  .orders = {20}};
  ASSERT_TRUE(launch(2, 143, trainer));
  trainer.stop_after = 0;
  trainer.size = [](Job& job) { return 20 - job.rank(); };
  ASSERT_TRUE(launch(2, 2, trainer));
  EXPECT_THAT(output, HasSubstr("size is 19, but must be at least 20 on every rank"));
  ASSERT_TRUE(launch(1, 0, trainer));
  EXPECT_THAT(printed_after("totals "), ElementsAre("8 40 8"));
}

// A job stopped in the middle of an order by one release is resumed by the next.
TEST_F(Orders, NeverChange) {
  EXPECT_THAT(
      ending(
          {.options = {.batch_size = 5, .steps_per_epoch = 3}, .size = always(5), .orders = {5}}),
      testing::StartsWith("4 0 3 1 2 3 2 0 4 1 0 2 3 4 1\n"));
}

}  // namespace
}  // namespace limber::test
