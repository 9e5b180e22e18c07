// What a failure or a mistake may not do to the saved state.

#include <cmath>
#include <csignal>

#include "fixture.hpp"

namespace limber::test {
namespace {

using testing::AllOf;

struct Numbers {
  [[nodiscard]] static std::int64_t size() { return 8; }
  [[nodiscard]] static float fetch(std::span<const std::int64_t> indices) {
    return static_cast<float>(indices[0]);
  }
};

// Four steps a pass, each of which adds 1 to the weight.
struct Model {
  explicit Model(Job& owner) : job(owner) {}

  void pass(const std::function<void(Step&)>& before_reduce = {},
            const std::function<void(Step&)>& in_update = {}) {
    for (auto& step : loader) {
      gradients.span()[0] = weight;
      if (before_reduce) before_reduce(step);
      if (!step.reduce(gradients)) continue;
      weight += 1;
      if (in_update) in_update(step);
    }
  }

  void train(int epochs, const std::function<void(Step&)>& in_update = {}) {
    for ([[maybe_unused]] const int epoch : job.epochs(epochs)) pass({}, in_update);
  }

  Job& job;
  float weight = 0;
  Tracked saved = job.track("weight", weight);
  Gradients gradients{job, 1};
  Numbers numbers;
  DataLoader<Numbers> loader{job, "train", numbers, {.batch_size = 2}};
};

class WholeState : public JobTest {
 protected:
  std::string saved_weight() {
    EXPECT_TRUE(launch(1, 0, [](Job& job) { job.log("weight {}", Model(job).weight); }));
    return printed_after("\nweight ").at(0);
  }

  Cluster start(int replicas, const Trainer& trainer) {
    return {replicas, directory(), [&](int) { return run(trainer); }};
  }
};

TEST_F(WholeState, AOnceThatFailedOnOneRankRunsAgain) {
  const auto exporting = [](int failing_rank) {
    return [=](Job& job) {
      Model model(job);
      for (const int epoch : job.epochs(3)) {
        model.pass();
        job.once("export", [&] {
          model.weight += 100;
          if (job.rank() == failing_rank && epoch == 1) throw Error("the disk is full");
          job.log("exported {}", epoch);
        });
      }
    };
  };
  for (const int failing : {0, 1}) {
    start_another_job();
    Cluster job = start(2, exporting(failing));
    EXPECT_EQ(job[failing].wait(), exit_code::kFailed);
    EXPECT_EQ(job[1 - failing].wait(), exit_code::kRestart);
    ASSERT_TRUE(launch(2, 0, exporting(-1)));
    EXPECT_THAT(printed_after("exported "), ElementsAre("1", "2"));
    EXPECT_EQ(saved_weight(), "312");
  }
}

TEST_F(WholeState, OneRankMayCatchWhatItsOnceThrowsAndTryAgainOrGoOn) {
  for (const int tries : {1, 2}) {
    start_another_job();
    ASSERT_TRUE(launch(2, 0, [=](Job& job) {
      Model model(job);
      for ([[maybe_unused]] const int epoch : job.epochs(2)) {
        model.pass();
        int runs = 0;
        for (int left = tries; left > 0; --left) {
          try {
            job.once("upload", [&] {
              if (++runs == 1 && job.rank() == 1) throw Error("no route");
            });
          } catch (const Error&) {
            EXPECT_EQ(job.rank(), 1);
          }
        }
        EXPECT_EQ(runs, job.rank() == 1 ? tries : 1);
      }
    }));
  }
}

TEST_F(WholeState, AOnceWhoseOwnChangeGuardsItKeepsThatChange) {
  const auto phased = [](bool stop) {
    return [=](Job& job) {
      Model model(job);
      int phase = 0;
      const auto saved = job.track("phase", phase);
      EvalLoader held_out(job, "held out", model.numbers, {.local_batch_size = 1});
      for ([[maybe_unused]] const int epoch : job.epochs(2)) {
        model.pass();
        if (phase == 0) job.once("thaw", [&] { model.weight *= static_cast<float>(++phase + 1); });
        for ([[maybe_unused]] auto& step : held_out) {
          if (stop) job.request_stop();
        }
        model.weight += 100;
      }
    };
  };
  ASSERT_TRUE(launch(1, exit_code::kStopped, phased(true)));
  ASSERT_TRUE(launch(1, 0, phased(false)));
  EXPECT_THAT(output, Not(HasSubstr("warning")));
  EXPECT_EQ(saved_weight(), "212");
}

TEST_F(WholeState, AOnceAfterTheTrainingDoesNotSaveALargeStateInMidSwap) {
  ASSERT_TRUE(launch(2, 0, [](Job& job) {
    Model model(job);
    std::vector<char> large(16 << 20, 'a');
    const auto saved = job.track("large", large);
    model.train(1);
    large.back() = 'b';
    job.once("export", [] {});
    large.back() = 'a';
  }));
  EXPECT_TRUE(launch(1, 0, [](Job& job) {
    std::vector<char> large;
    const auto saved = job.track("large", large);
    EXPECT_EQ(large.back(), 'a');
  }));
}

TEST_F(WholeState, ASurvivorKeepsAModelWhoseHandleHasEnded) {
  const auto publishing = [](bool die) {
    return [=](Job& job) {
      Model(job).train(2);
      int published = 0;
      const auto saved = job.track("published", published);
      job.once("count", [&] { ++published; });
      Numbers numbers;
      const DataLoader later(job, "later", numbers, {.batch_size = 2});  // which moves the record
      job.once("publish", [&] {
        if (die && job.rank() == 0) std::raise(SIGKILL);
      });
    };
  };
  ASSERT_TRUE(start(2, publishing(true)).all_exit_with(exit_code::kRestart, 0));
  EXPECT_EQ(saved_weight(), "8");
}

TEST_F(WholeState, ASurvivorSavesRank0sProfile) {
  Cluster job = start(2, [](Job& own) {
    Model model(own);
    own.profiler().start(1000 + own.rank());
    own.profiler().commit(StepKind::kOptimizer);
    model.train(3, [&](Step& step) {
      if (step.number() == 10 && own.rank() == 0) std::raise(SIGKILL);
    });
  });
  ASSERT_TRUE(job.all_exit_with(exit_code::kRestart, 0));
  std::vector<std::int64_t> sizes;
  for (const auto& [key, row] : saved().profile) sizes.push_back(key.local_bsz);
  EXPECT_THAT(sizes, AllOf(testing::Contains(1000), Not(testing::Contains(1001))));
}

TEST_F(WholeState, AHalfAppliedUpdateIsNeverSaved) {
  for (const bool by_break : {true, false}) {
    start_another_job();
    ASSERT_TRUE(launch(1, 0, [=](Job& job) {
      Model model(job);
      for (const int epoch : job.epochs(2)) {
        try {
          model.pass({}, [](Step& step) {
            if (step.number() == 6) throw Error("the optimizer failed");
          });
        } catch (const Error&) {
          if (by_break) break;
        }
        if (epoch == 0) job.checkpoint();
      }
      job.once("export", [] {});
      job.checkpoint();
    }));
    EXPECT_THAT(output, HasSubstr("left the update of step 6 half done"));
    EXPECT_EQ(saved_weight(), "4");
  }
}

TEST_F(WholeState, OneRankMayEnterTheEpochsLoopAgain) {
  ASSERT_TRUE(launch(2, 0, [](Job& job) {
    Model model(job);
    bool flaky = job.rank() == 1;
    const auto train = [&] {
      for ([[maybe_unused]] const int epoch : job.epochs(3)) {
        model.weight *= 2;
        model.pass([&](Step& step) {
          if (step.number() == 6 && std::exchange(flaky, false)) throw Error("a read failed");
        });
      }
    };
    try {
      train();
    } catch (const Error&) {
      train();
    }
    EXPECT_EQ(model.weight, (4 * 2 + 4) * 2 + 4);
  }));
}

TEST_F(WholeState, AFailureWhileAStopIsPendingSavesTheLastWholeStep) {
  for (const int replicas : {1, 2}) {
    start_another_job();
    ASSERT_TRUE(launch(replicas, exit_code::kStopped, [](Job& job) {
      Model model(job);
      model.pass([&](Step& step) {
        if (step.number() != 3) return;
        job.group().barrier();
        std::raise(SIGTERM);
        throw Error("the decoder ended");
      });
    }));
    EXPECT_THAT(output, HasSubstr("the decoder ended"));
    EXPECT_EQ(saved_weight(), "2");
  }
}

TEST_F(WholeState, WeightsThatTurnNanPushNoSoundCheckpointOut) {
  const auto ruining = [](int epochs) {
    return [=](Job& job) {
      Model model(job);
      for ([[maybe_unused]] const int epoch : job.epochs(epochs)) {
        model.pass({}, [&](Step& step) {
          if (step.number() == 6) model.weight = NAN;
        });
        job.checkpoint();
      }
    };
  };
  // It ends on them, or reaches limit.non_finite_steps.
  for (const int epochs : {3, 100}) {
    start_another_job();
    ASSERT_TRUE(launch(1, 0, ruining(1)));
    ASSERT_TRUE(launch(2, exit_code::kFailed, ruining(epochs), {{"LIMBER_CHECKPOINT_KEEP", "1"}}));
    EXPECT_THAT(output, HasSubstr("will resume from step 4"));
    EXPECT_EQ(saved_weight(), "4");
  }
}

TEST_F(WholeState, ALargerBatchIsTriedOnlyOnceTheStepBeforeItIsDurable) {
  ASSERT_TRUE(launch(1, 0, [&](Job& job) {
    std::vector<char> ballast(32 << 20);  // so that a save takes longer than the start of a step
    const auto saved_ballast = job.track("ballast", ballast);
    Gradients gradients(job, 1);
    StepDriver driver(job, "stream", {.batch_size = 8, .halve_steps = false});
    for (const std::int64_t samples : {2, 8}) {
      ASSERT_EQ(driver.begin_step(), 8);
      for (Step& step : driver.micro_batches(samples)) {
        if (samples == 8) {
          EXPECT_EQ(saved().step, 1);
        }
        EXPECT_TRUE(step.reduce(gradients));
      }
    }
    driver.end_pass();
  }));
}

using Mistakes = WholeState;

TEST_F(Mistakes, StateThatDiffersBetweenRanksIsNamed) {
  const auto summing = [](TrackOptions options) {
    return [=](Job& job) {
      Model model(job);
      int own_sum = 0;
      const auto saved_sum = job.track("own sum", own_sum, options);
      model.train(3, [&](Step& /*step*/) { own_sum += job.rank() / 2; });
    };
  };
  const auto named = HasSubstr(R"(state "own sum" differs between ranks 0 and 2)");
  ASSERT_TRUE(launch(3, 0, summing({})));
  EXPECT_THAT(output, AllOf(named, HasSubstr("may_differ")));
  EXPECT_EQ(printed_after("differs between").size(), 1);

  start_another_job();
  ASSERT_TRUE(launch(3, exit_code::kFailed, summing({}), {{"LIMBER_CHECK_DIVERGENCE", "error"}}));
  EXPECT_THAT(output, named);
  EXPECT_THAT(output, Not(HasSubstr("after step 12"))) << "it is found early";

  start_another_job();
  ASSERT_TRUE(launch(3, 0, summing({}), {{"LIMBER_CHECK_DIVERGENCE", "off"}}));
  EXPECT_THAT(output, Not(named));
  start_another_job();
  EXPECT_TRUE(launch(3, 0, summing({.may_differ = true}), {{"LIMBER_CHECK_DIVERGENCE", "error"}}));
}

TEST_F(Mistakes, UnequalCountsForMicroBatchesAreNamed) {
  for (const int first : {8, 7}) {
    start_another_job();
    ASSERT_TRUE(launch(2, exit_code::kFailed, [=](Job& job) {
      Gradients gradients(job, 1);
      StepDriver driver(job, "stream", {.batch_size = 8, .max_local_batch_size = 2});
      ASSERT_EQ(driver.begin_step(), 8);
      for (Step& step : driver.micro_batches(job.rank() == 0 ? first : 3)) {
        EXPECT_FALSE(step.reduce(gradients));
      }
    }));
    EXPECT_THAT(output,
                HasSubstr(fmt::format("given {} samples on rank 0 but 3 on rank 1", first)));
  }
}

TEST_F(Mistakes, AnEpochsLoopThatYieldsNothingIsNamed) {
  const auto folds = [](int second_goal) {
    return [=](Job& job) {
      Model model(job);
      for (const int goal : {2, second_goal}) model.train(goal);
    };
  };
  ASSERT_TRUE(launch(1, 0, folds(2)));
  EXPECT_THAT(output, HasSubstr("warning: job.epochs(2) yields nothing"));
  ASSERT_TRUE(launch(1, 0, folds(4)));
  EXPECT_THAT(output, Not(HasSubstr("warning")));
  ASSERT_TRUE(launch(1, 0, folds(4)));
  EXPECT_THAT(output,
              HasSubstr("trained nothing in this launch: job.epochs(4) is done; ask for more"));
}

}  // namespace
}  // namespace limber::test
