#include <csignal>
#include <random>
#include <thread>

#include "runtime/fixture.hpp"

namespace limber::test {
namespace {

class Stops : public JobTest {
 protected:
  // The ledger, with `signal` raised on one rank the `count`-th time that it reaches `place`.
  static LedgerOptions signalled(LedgerOptions options, int rank, Place place, int count,
                                 int signal = SIGTERM) {
    options.at = [=](const Moment& moment) mutable {
      if (moment.job.rank() == rank && moment.place == place && --count == 0) std::raise(signal);
    };
    return options;
  }

  void expect_all_left_at_the_saved_step(int replicas) {
    EXPECT_EQ(printed_after("left at step "), std::vector(replicas, std::to_string(saved().step)));
  }
};

TEST_F(Stops, ASignalToAnyRankAtAnyPlaceSavesOneStepEverywhere) {
  const LedgerOptions options{.epochs = 3, .loader = {.batch_size = 64, .max_local_batch_size = 8}};
  std::mt19937 random(1);
  for (const Place place : {Place::kEpochStart, Place::kBackward, Place::kUpdate,
                            Place::kEvaluation, Place::kEpochEnd}) {
    for (const int signal : {SIGTERM, SIGUSR1, SIGINT}) {
      start_another_job();
      const int rank = static_cast<int>(random() % 3);
      const int count =
          1 + static_cast<int>(random() %
                               (place == Place::kEpochStart || place == Place::kEpochEnd ? 2 : 14));
      ASSERT_TRUE(launch(3, 143, signalled(options, rank, place, count, signal)));
      expect_all_left_at_the_saved_step(3);
      ASSERT_TRUE(launch(2, 0, options));
      EXPECT_THAT(output, HasSubstr(R"("samples": 3009, "applied": 3009)"));
    }
  }
}

TEST_F(Stops, ASignalFromOutsideAtARandomMomentLosesNothing) {
  std::mt19937 random(2);
  const Arguments trainer{program("ledger_trainer"), "epochs=1000000", "max_local=8", "prefetch=1",
                          "until=" + (scratch / "enough").string()};
  for (int round = 0; round < 8; ++round) {
    const int replicas = 1 + static_cast<int>(random() % 4);
    Cluster cluster(replicas, directory(), trainer);
    cluster[0].await_output("audited");
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 5000));  // picks the moment
    cluster[static_cast<int>(random() % replicas)].signal(SIGTERM);
    ASSERT_TRUE(cluster.all_exit_with(143));
    output = cluster.output();
    expect_all_left_at_the_saved_step(replicas);
  }
  write_file(scratch / "enough", "");
  EXPECT_TRUE(Cluster(2, directory(), trainer).all_exit_with(0));
  EXPECT_EQ(saved().samples, 1003 * saved().epoch);
}

TEST_F(Stops, TakeAtMostTwoStepsEvenAfterThousandsOfEmptyOnes) {
  for (const bool before_reduce : {true, false}) {
    start_another_job();
    ASSERT_TRUE(launch(2, 143, [&](Job& job) {
      const Indices data{1'000'000};
      DataLoader train(job, "train", data, {.batch_size = 2});
      Gradients gradients(job, 1);
      for (auto& step : train) {
        const bool now = job.rank() == 1 && step.number() == 5000;
        if (now && before_reduce) std::raise(SIGTERM);
        EXPECT_TRUE(step.reduce(gradients));
        if (now) std::raise(SIGTERM);
      }
    }));
    EXPECT_GE(saved().step, 5000);
    EXPECT_LE(saved().step, before_reduce ? 5000 : 5001);
  }
}

TEST_F(Stops, InterruptALongEvaluation) {
  EXPECT_TRUE(launch(2, 143, [](Job& job) {
    const Indices endless{std::int64_t{1} << 60};
    EvalLoader test(job, "test", endless, {.local_batch_size = 1});
    for (auto& step : test) {
      if (step.indices()[0] == 100) std::raise(SIGTERM);
    }
  }));
}

TEST_F(Stops, ASecondSigintEndsTheProcessButSigtermMayRepeat) {
  for (const auto& [signal, status] : {std::pair(SIGINT, -SIGINT), {SIGTERM, 143}}) {
    const int number = signal;
    EXPECT_TRUE(launch(1, status, [number](Job& job) {
      std::raise(number);
      job.log("still here");
      std::raise(number);
      train_ledger(job, {});
    }));
    EXPECT_THAT(output, HasSubstr("still here"));
  }
}

TEST_F(Stops, UnwindTheStackPastOrdinaryHandlersAndCannotBeSwallowed) {
  ASSERT_TRUE(launch(2, 143, [](Job& job) {
    job.request_stop();
    for (int attempt = 0; attempt < 2; ++attempt) {
      try {
        train_ledger(job, {});
      } catch (const std::exception&) {
        ADD_FAILURE();
      } catch (...) {
        job.log("swallowed");
      }
    }
  }));
  EXPECT_THAT(printed_after("left at step "), ElementsAre("0", "0", "0", "0"));
}

TEST_F(Stops, FivePreemptionsEndWithTheUnbrokenRunsWeights) {
  for (const int replicas : {1, 3}) {
    // Above the reference batch, so that the noise estimate's state matters too.
    LedgerOptions options{.epochs = 4, .loader = {.batch_size = 64, .reference_batch_size = 16}};
    if (replicas > 1) options.loader.max_local_batch_size = 9;
    start_another_job();
    ASSERT_TRUE(launch(replicas, 0, options));
    const std::vector<std::string> unbroken = printed_after("weights_hash");
    ASSERT_EQ(unbroken.size(), 1);

    start_another_job();
    options.loader.prefetch_threads = 2;
    for (const auto& [place, count] : {std::pair(Place::kBackward, 5),
                                       {Place::kUpdate, 7},
                                       {Place::kEvaluation, 2},
                                       {Place::kUpdate, 1},
                                       {Place::kEpochEnd, 1}}) {
      ASSERT_TRUE(launch(replicas, 143, signalled(options, replicas - 1, place, count)));
    }
    ASSERT_TRUE(launch(replicas, 0, options));
    EXPECT_EQ(printed_after("weights_hash"), unbroken);
  }
}

TEST_F(Stops, EachSampleCountsOnceAcrossStopsAtTheEdgesOfAnEpoch) {
  for (const auto& [samples, last_step] : {std::pair(1003, 16), {2, 1}}) {
    const std::vector<std::pair<Place, int>> edges = {{Place::kEpochStart, 1},
                                                      {Place::kBackward, 1},
                                                      {Place::kUpdate, last_step},
                                                      {Place::kEpochEnd, 1}};
    for (const auto& [place, count] : edges) {
      start_another_job();
      const LedgerOptions options{.samples = samples, .epochs = 4};
      ASSERT_TRUE(launch(samples == 2 ? 3 : 1, 143, signalled(options, 0, place, count)));
      ASSERT_TRUE(launch(3, 143, signalled(options, 2, place, count)));
      ASSERT_TRUE(launch(samples == 2 ? 3 : 2, 0, options));
      EXPECT_THAT(output, HasSubstr(fmt::format(R"("samples": {0}, "applied": {0})", 4 * samples)));
    }
  }
}

TEST_F(Stops, EachSampleCountsOnceForRandomSizesBatchesAndReplicas) {
  std::mt19937 random(3);
  const auto from_1_to = [&](std::int64_t most) { return 1 + static_cast<int>(random() % most); };
  int stops = 0;
  for (int trial = 0; trial < 15; ++trial) {
    start_another_job();
    LedgerOptions options{.samples = trial == 0 ? 4500 : from_1_to(trial % 2 == 0 ? 8 : 200),
                          .epochs = 3};
    for (int launches = 0; launches < 4; ++launches) {
      const std::int64_t batch = options.samples / 40 + from_1_to(40);
      options.loader = {.batch_size = batch,
                        .max_local_batch_size = from_1_to(batch),
                        .prefetch_threads = from_1_to(3) - 1};
      const int replicas = from_1_to(4);
      const LedgerOptions stopping =
          signalled(options, from_1_to(replicas) - 1, Place::kBackward, from_1_to(12));
      Cluster cluster(replicas, directory(), [&](int /*rank*/) {
        return run([&](Job& job) { train_ledger(job, stopping); });
      });
      // The job may well finish before the signal.
      const int status = cluster[0].wait() == 0 ? 0 : 143;
      ASSERT_TRUE(cluster.all_exit_with(status)) << "trial " << trial;
      if (status == 143) ++stops;
    }
    ASSERT_TRUE(launch(from_1_to(4), 0, options));
    EXPECT_THAT(output,
                HasSubstr(fmt::format(R"("samples": {0}, "applied": {0})", 3 * options.samples)));
  }
  EXPECT_GE(stops, 15);
}

}  // namespace
}  // namespace limber::test
