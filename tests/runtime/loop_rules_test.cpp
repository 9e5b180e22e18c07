// One test for each of the rules in docs/trainer.md.

#include <cmath>

#include "runtime/fixture.hpp"

namespace limber::test {
namespace {

using testing::Each;

const Indices kData{12};
// Three steps a pass, of two micro-batches each on two replicas.
const LoaderOptions kAccumulating{.batch_size = 4, .max_local_batch_size = 1};

using Rules = JobTest;

TEST_F(Rules, TheJobIsSavedWhenTheEpochsRunOutAndARerunTrainsNothing) {
  const auto trainer = [](int epochs) {
    return [epochs](Job& job) {
      int updates = 0;
      const auto tracked = job.track("updates", updates);
      EXPECT_EQ(tracked.restored(), job.resumed());
      DataLoader train(job, "train", kData, kAccumulating);
      Gradients gradients(job, 1);
      for (const int epoch : job.epochs(epochs)) {
        job.log("began epoch {}", epoch);
        train_pass(train, gradients, [&](Step&) { ++updates; });
      }
      job.log("updates: {}", updates);
      updates = -1;  // too late to be saved
    };
  };
  ASSERT_TRUE(launch(2, 0, trainer(2)));
  ASSERT_TRUE(launch(3, 0, trainer(2)));
  EXPECT_THAT(output, Not(HasSubstr("began epoch")));
  EXPECT_THAT(printed_after("updates: "), ElementsAre("6"));
  ASSERT_TRUE(launch(1, 0, trainer(3)));
  EXPECT_THAT(printed_after("began epoch "), ElementsAre("2"));
  EXPECT_THAT(printed_after("updates: "), ElementsAre("9"));
}

TEST_F(Rules, EachMicroBatchHasExactlyOneReduce) {
  const std::map<std::string, std::function<void(Step&, Gradients&, Gradients&)>> misuses = {
      {"advanced without a call to step.reduce", [](Step&, Gradients&, Gradients&) {}},
      {"called twice",
       [](Step& step, Gradients& a, Gradients& b) { (void)step.reduce(a), (void)step.reduce(b); }},
      {"the same Gradients twice",
       [](Step& step, Gradients& a, Gradients&) { (void)step.reduce(a, a); }},
      {"must reduce the same Gradients",
       [](Step& step, Gradients& a, Gradients& b) {
         (void)step.reduce(step.offset() == 0 ? a : b);
       }},
      {"set_weight must come before",
       [](Step& step, Gradients& a, Gradients&) { (void)step.reduce(a), step.set_weight(1); }},
      {"weight is -1", [](Step& step, Gradients&, Gradients&) { step.set_weight(-1); }},
      {"step.commit must follow", [](Step& step, Gradients&, Gradients&) { step.commit(); }},
  };
  for (const auto& misuse : misuses) {
    EXPECT_TRUE(launch(1, 2, [&](Job& job) {
      DataLoader train(job, "train", kData, kAccumulating);
      Gradients first(job, 1);
      Gradients second(job, 1);
      for (auto& step : train) misuse.second(step, first, second);
    }));
    EXPECT_THAT(output, HasSubstr(misuse.first));
  }
}

TEST_F(Rules, AStepCommitsOnAdvanceAndMayReduceSeveralOrAlternatingGradients) {
  EXPECT_TRUE(launch(2, 0, [](Job& job) {
    DataLoader train(job, "train", kData, kAccumulating);
    Gradients first(job, 3);
    Gradients second(job, 50);
    for (auto& step : train) {
      EXPECT_EQ(job.steps(), step.number() - 1);
      const auto offset = static_cast<float>(step.offset());
      std::ranges::fill(first.span(), offset);
      std::ranges::fill(second.span(), 2 * offset);
      const std::int64_t turn = step.number();
      if (!(turn == 1 ? step.reduce(first, second) : step.reduce(turn == 2 ? first : second)))
        continue;
      EXPECT_THAT(first.span(), Each(turn != 3 ? 1.5F : offset));
      EXPECT_THAT(second.span(), Each(turn != 2 ? 3 : 2 * offset));
      EXPECT_EQ(job.steps(), step.number() - 1);
    }
    EXPECT_EQ(job.steps(), 3);
  }));
}

TEST_F(Rules, GradientsAreZeroedOnAdvanceUnlessThatIsTurnedOff) {
  EXPECT_TRUE(launch(2, 0, [](Job& job) {
    DataLoader train(job, "train", kData, kAccumulating);
    Gradients zeroed(job, 5);
    Gradients kept(job, 5, {.zero_on_advance = false});
    std::ranges::fill(kept.span(), 7);
    for (auto& step : train) {
      EXPECT_THAT(zeroed.span(), Each(0));
      EXPECT_THAT(kept.span(), Each(7));
      std::ranges::fill(zeroed.span(), 1);
      EXPECT_EQ(step.reduce(zeroed, kept), step.is_last());
    }
    EXPECT_EQ(job.steps(), 3);
  }));
}

TEST_F(Rules, ARestartSkipsFinishedPassesAndOnceButRerunsEvaluationAndPlainCode) {
  const auto trainer = [](Job& job) {
    int schedule = 0;
    const auto tracked = job.track("schedule", schedule);
    DataLoader train(job, "train", kData, kAccumulating);
    EvalLoader test(job, "test", kData, {.local_batch_size = 2});
    Gradients gradients(job, 1);
    job.once("greet", [&] { job.log("> greeting"); });
    for (const int epoch : job.epochs(2)) {
      train_pass(train, gradients, [&](Step& step) { job.log("> step {}", step.number()); });
      job.once("schedule", [&] { ++schedule; });
      job.log("> plain code of epoch {}", epoch);
      for (auto& step : test) {
        step.add("samples", step.size());
        if (epoch == 1 && !job.resumed()) job.request_stop();
      }
      job.log("> evaluated {}, schedule {}", test.total("samples"), schedule);
    }
    job.once("export", [&] { job.log("> export"); });
  };
  ASSERT_TRUE(launch(2, 143, trainer));
  EXPECT_THAT(output, HasSubstr("> greeting"));
  ASSERT_TRUE(launch(3, 0, trainer));
  EXPECT_THAT(printed_after("> "),
              ElementsAre("plain code of epoch 1", "evaluated 12, schedule 2", "export"));
  ASSERT_TRUE(launch(1, 0, trainer));
  EXPECT_THAT(printed_after("> "), ElementsAre());
}

TEST_F(Rules, PassesBeforeInsideAndAfterTheEpochsEachResumeWhereTheyWere) {
  // Stops after every step, so each launch replays all that came before.
  const auto trainer = [](Job& job) {
    DataLoader train(job, "train", kData, {.batch_size = 6});
    Gradients gradients(job, 1);
    const auto pass = [&](const std::string& name) {
      train_pass(train, gradients, [&](Step&) {
        job.log("> {}", name);
        job.request_stop();
      });
    };
    pass("warm-up");
    for (const int epoch : job.epochs(2)) {
      pass(fmt::format("{}a", epoch));
      pass(fmt::format("{}b", epoch));
    }
    pass("fine-tuning");
  };
  for (const std::string name : {"warm-up", "0a", "0b", "1a", "1b", "fine-tuning"}) {
    for (int step = 0; step < 2; ++step) {
      ASSERT_TRUE(launch(1, 143, trainer));
      EXPECT_THAT(printed_after("> "), ElementsAre(name));
    }
  }
  EXPECT_TRUE(launch(1, 0, trainer));
}

TEST_F(Rules, AStopOrCheckpointInsideAStepWaitsForItsEnd) {
  for (const bool stop : {true, false}) {
    for (const int asking_rank : {0, 1}) {
      start_another_job();
      ASSERT_TRUE(launch(2, stop ? 143 : 1, [=](Job& job) {
        DataLoader train(job, "train", kData, kAccumulating);
        EvalLoader test(job, "test", kData, {.local_batch_size = 1});
        Gradients gradients(job, 1);
        for (auto& step : train) {
          if (step.number() == 2 && !step.is_last()) {
            if (job.rank() == asking_rank) stop ? job.request_stop() : job.checkpoint();
            for (auto& batch : test) batch.add("n", 1);
          }
          // Every rank fails between the reduce and the commit, where none can save.
          if (step.reduce(gradients) && step.number() == 3) throw Error("the end");
        }
      }));
      EXPECT_EQ(saved().step, 2);
    }
  }
}

TEST_F(Rules, AfterCommitAnEvaluationInsideTheLoopCanBeStopped) {
  ASSERT_TRUE(launch(2, 143, [](Job& job) {
    const Indices endless{std::int64_t{1} << 60};
    DataLoader train(job, "train", kData, kAccumulating);
    EvalLoader test(job, "test", endless, {.local_batch_size = 1});
    Gradients gradients(job, 1);
    train_pass(train, gradients, [&](Step& step) {
      step.commit();
      if (job.steps() < 2) return;
      for ([[maybe_unused]] auto& batch : test) job.request_stop();
    });
  }));
  EXPECT_EQ(saved().step, 2);
  EXPECT_EQ(saved().loaders.at("train").position, 8);
}

TEST_F(Rules, BreakEndsThePassAndDiscardsAPartialAccumulation) {
  EXPECT_TRUE(launch(2, 0, [](Job& job) {
    DataLoader train(job, "train", kData, kAccumulating);
    Gradients gradients(job, 1);
    for (const int epoch : job.epochs(3)) {
      for (auto& step : train) {
        gradients.span()[0] = epoch == 0 ? 100 : 1;
        const bool updates = step.reduce(gradients);
        if (epoch == 0) break;  // in the first micro-batch
        if (!updates) continue;
        EXPECT_EQ(gradients.span()[0], 1);
        if (epoch == 1) break;  // after an update, which counts
      }
      EXPECT_EQ(job.steps(), (std::array{0, 1, 4})[epoch]);
    }
  }));
}

TEST_F(Rules, BreakOutOfTheEpochsSavesAndEndsThatLoopForGood) {
  const auto trainer = [](Job& job) {
    DataLoader train(job, "train", kData, kAccumulating);
    EvalLoader test(job, "test", kData, {.local_batch_size = 1});
    Gradients gradients(job, 1);
    for (const int epoch : job.epochs(9)) {
      for ([[maybe_unused]] auto& step : test) break;
      EXPECT_THROW((void)test.total("n"), UsageError);
      train_pass(train, gradients);
      if (epoch == 1) break;
    }
  };
  for (int launches = 0; launches < 2; ++launches) {
    ASSERT_TRUE(launch(2, 0, trainer));
    EXPECT_EQ(saved().step, 6);
    EXPECT_EQ(saved().epoch, 2);
  }
}

TEST_F(Rules, ASkippedStepUsesItsSamplesAndItsNumberButAddsNoProgress) {
  EXPECT_TRUE(launch(2, 0, [](Job& job) {
    DataLoader train(job, "train", kData, kAccumulating);
    Gradients gradients(job, 1);
    std::vector<std::int64_t> updates;
    for (auto& step : train) {
      if (step.number() == 2 && step.offset() == 1) gradients.span()[0] = NAN;
      if (step.reduce(gradients)) updates.push_back(step.number());
    }
    EXPECT_THAT(updates, ElementsAre(1, 3));
    EXPECT_EQ(job.samples(), 12);
    EXPECT_EQ(job.progress(), 2);
  }));
}

TEST_F(Rules, EffectiveEpochsEndThePassAtTheProgressAndThenFinishTheBody) {
  const auto trainer = [](Job& job) {
    DataLoader train(job, "train", kData, {.batch_size = 2, .reference_batch_size = 4});
    Gradients gradients(job, 1);
    for (const int epoch : job.effective_epochs(1.5)) {
      train_pass(train, gradients, [&](Step& step) {
        EXPECT_DOUBLE_EQ(job.fraction_done(), static_cast<double>(job.steps()) / 9);
        if (step.number() == 9) job.request_stop();
      });
      job.log("> epoch {} ends at step {}, progress {}", epoch, job.steps(), job.progress());
    }
  };
  ASSERT_TRUE(launch(2, 143, trainer));
  EXPECT_THAT(printed_after("> "), ElementsAre("epoch 0 ends at step 6, progress 3"));
  ASSERT_TRUE(launch(1, 0, trainer));
  EXPECT_THAT(printed_after("> "), ElementsAre("epoch 1 ends at step 9, progress 4.5"));
  ASSERT_TRUE(launch(1, 0, trainer));
  EXPECT_THAT(printed_after("> "), ElementsAre());
}

struct Streamed {
  void save(std::ostream& out) const { out << value << '\n'; }
  void load(std::istream& in) { in >> value; }
  int value = 0;
};

struct Archived {
  template <class Archive>
  void save(Archive& archive) const {
    archive(words);
  }
  template <class Archive>
  void load(Archive& archive) {
    archive(words);
  }
  std::vector<std::string> words;
};

TEST_F(Rules, StateGoesThroughStreamsOrCerealAndStartsFromRank0s) {
  const auto trainer = [](Job& job) {
    const int seed = job.resumed() ? -1 : 40 + job.rank();
    Streamed streamed{seed};
    Archived archived{{std::to_string(seed)}};
    const auto first = job.track("streamed", streamed);
    const auto second = job.track("../an \"odd\" name", archived);
    EXPECT_EQ(streamed.value, 40);
    EXPECT_THAT(archived.words, ElementsAre("40"));
    for (const int epoch : job.epochs(job.resumed() ? 2 : 1)) {
      int of_this_epoch = epoch;
      const auto brief = job.track("brief", of_this_epoch);
      EXPECT_EQ(of_this_epoch, epoch);
    }
  };
  EXPECT_TRUE(launch(3, 0, trainer));
  EXPECT_TRUE(launch(2, 0, trainer));
}

TEST_F(Rules, WithoutADirectoryOneReplicaTrainsAndWarns) {
  const Outcome outcome = run_command({program("ledger_trainer")});
  EXPECT_EQ(outcome.status, 0);
  EXPECT_THAT(outcome.out, HasSubstr(R"("applied": 2006)"));
  EXPECT_THAT(outcome.err, HasSubstr("LIMBER_DIR is not set, so nothing will be saved"));
}

using BadOptions = JobTest;

TEST_F(BadOptions, GetAnErrorNamingTheFieldTheValueAndTheRule) {
  const auto loader = [](std::int64_t size, const LoaderOptions& options) -> Trainer {
    return [=](Job& job) {
      const Indices data{size};
      const DataLoader train(job, "train", data, options);
    };
  };
  const std::map<std::string, Trainer> mistakes = {
      {"loader \"train\": the dataset's size is 0, but must be at least 1",
       loader(0, {.batch_size = 1})},
      {"loader \"train\": batch_size is 0, but must be at least 1", loader(9, {})},
      {"max_batch_size is 16, but must be at least batch_size (32)",
       loader(9, {.batch_size = 32, .max_batch_size = 16})},
      {"max_local_batch_size is 0, but must be at least 1",
       loader(9, {.batch_size = 1, .max_local_batch_size = 0})},
      {"reference_batch_size is -1, but must be at least 1",
       loader(9, {.batch_size = 1, .reference_batch_size = -1})},
      {"halve_steps is false, but must be true if",
       loader(9, {.batch_size = 1, .max_batch_size = 2, .halve_steps = false})},
      {"prefetch_threads is -1, but must be from 0 to 256",
       loader(9, {.batch_size = 1, .prefetch_threads = -1})},
      {"loader \"test\": local_batch_size is 0, but must be at least 1",
       [](Job& job) { const EvalLoader test(job, "test", kData, {}); }},
      {"a state's name is \"x\", but must differ from those of the states tracked already",
       [](Job& job) {
         int x = 0;
         const auto first = job.track("x", x);
         const auto second = job.track("x", x);
       }},
      {"a loader's name is \"x\", but must differ",
       [](Job& job) {
         const StepDriver first(job, "x", {.batch_size = 1});
         const StepDriver second(job, "x", {.batch_size = 1});
       }},
      {"must be valid UTF-8", [](Job& job) { job.once("\xff", [] {}); }},
      {"the size of Gradients is 0, but must be", [](Job& job) { const Gradients none(job, 0); }},
      {"the number of epochs is -1, but must be at least 0",
       [](Job& job) { (void)job.epochs(-1); }},
  };
  for (const auto& [message, trainer] : mistakes) {
    EXPECT_TRUE(launch(1, 2, trainer));
    EXPECT_THAT(output, HasSubstr(message));
  }
}

TEST_F(BadOptions, InTheEnvironmentAreRefusedLikewise) {
  const std::map<std::string, Environment> mistakes = {
      {"LIMBER_RANK is 2, but must be at least 0 and below LIMBER_REPLICAS (2)",
       as_rank(2, 2, directory())},
      {"LIMBER_REPLICAS is 0, but must be from 1", as_rank(0, 0, directory())},
      {"LIMBER_RANK is \"one\", but must be a whole number",
       {{"LIMBER_RANK", "one"}, {"LIMBER_REPLICAS", "2"}}},
      {"LIMBER_DIR is unset, but must be set", {{"LIMBER_RANK", "0"}, {"LIMBER_REPLICAS", "2"}}},
  };
  for (const auto& [message, environment] : mistakes) {
    const Outcome outcome = run_command({program("ledger_trainer")}, environment);
    EXPECT_EQ(outcome.status, 2);
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }
}

}  // namespace
}  // namespace limber::test
