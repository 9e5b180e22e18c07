// Ranks that die, freeze or leave.

#include <thread>

#include "fixture.hpp"
#include "limber/checkpoint/internal/survey.hpp"

namespace limber::test {
namespace {

void terminate() {
  std::raise(SIGTERM);
}

TEST_F(Elastic, GoesOnFromAtMostAStepBackWhenAnyRankDies) {
  once_at(Place::kBackward, 0, 5, die);
  once_at(Place::kUpdate, 3, 9, die);
  once_at(Place::kEvaluation, 1, kStepsPerEpoch, die);
  launch(5, 2, 5);
  expect_to_finish_on({2, 4});
  for (const char* steps : {"[45], epoch 0, on 4", "(9|10), epoch 0, on 3", "16, epoch 0, on 2"}) {
    EXPECT_THAT(output(), testing::ContainsRegex(fmt::format("going on after step {}", steps)));
  }
}

TEST_F(Elastic, GoesOnWhenSeveralDieAtOnceOrDuringTheChange) {
  once_at(Place::kBackward, 0, 5, die);
  once_at(Place::kBackward, 2, 5, die);
  trainer = [this, calls = 0](Job& job) mutable {
    if (++calls == 2 && launch_rank() == 1) die();
    train(job);
  };
  launch(5, 1, 5);
  expect_to_finish_on({3, 4});
}

TEST_F(Elastic, GoesOnWhenRank0DiesInASave) {
  settings["LIMBER_CHECKPOINT_EVERY_STEPS"] = "5";
  once_at(Place::kBackward, 0, 2, [] { before_each_sync(die); });
  launch(3, 2, 3);
  expect_to_finish_on({1, 2});
}

TEST_F(Elastic, LetsARankLeaveAtAStepsEndAndSavesThatStep) {
  once_at(Place::kBackward, 0, 5, terminate);
  hooks.emplace_back([last = std::int64_t{-1}](const Moment& moment) mutable {
    if (moment.place != Place::kUpdate) return;
    EXPECT_EQ(moment.job.steps(), ++last) << "a step was repeated";
    if (last == 6) {
      EXPECT_TRUE(eventually([&] { return newest_checkpoint_step(moment.job.directory()) == 6; }));
    }
  });
  settings["LIMBER_CHECKPOINT_EVERY_SECONDS"] = "0";
  options.loader.max_local_batch_size = 8;  // or a larger one would be preceded by a save
  launch(3, 2, 3);
  EXPECT_EQ(process(0).wait(), exit_code::kStopped);
  expect_to_finish_on({1, 2});
  EXPECT_THAT(process(1).err(), HasSubstr("going on after step 6"));
}

TEST_F(Elastic, LetsARankLeaveAnEndlessEvaluation) {
  trainer = [](Job& job) {
    const Indices few{4}, endless{std::int64_t{1} << 60};
    Gradients gradients(job, 1);
    DataLoader train(job, "train", few, {.batch_size = 2});
    EvalLoader test(job, "test", endless, {.local_batch_size = 1});
    for (auto& step : train) std::ignore = step.reduce(gradients);
    if (job.replicas() == 1) return;
    for ([[maybe_unused]] auto& step : test) {
      if (job.rank() == 0) terminate();
    }
  };
  launch(2, 1, 2);
  EXPECT_EQ(process(0).wait(), exit_code::kStopped);
  EXPECT_EQ(process(1).wait(), 0) << output();
}

TEST_F(Elastic, SavesAndStopsWhenAllAreToldToOrTooFewWouldRemain) {
  for (const int leavers : {3, 2}) {
    hooks.clear();
    processes.clear();
    for (int number = 0; number < leavers; ++number) {
      once_at(Place::kBackward, number, 20 / leavers, terminate);
    }
    launch(3, 2, 3);
    for (Process& each : processes) EXPECT_EQ(each.wait(), exit_code::kStopped) << output();
    EXPECT_EQ(saved_step(), 20 / leavers + 1);
  }
}

TEST_F(Elastic, LosesNothingToSignalsThatComeOneByOne) {
  launch(3, 1, 3);
  ASSERT_TRUE(trains_on({0, 1, 2}));
  for (Process& each : processes) {
    each.signal(SIGTERM);
    EXPECT_EQ(each.wait(), exit_code::kStopped) << output();
  }
  EXPECT_THAT(process(2).out(), testing::EndsWith(fmt::format("at step {}\n", *saved_step())));
}

TEST_F(Elastic, SavesWhenTheLastToStayIsToldToLeaveDuringTheVote) {
  once_at(Place::kEpochStart, 1, 0,
          [&] { write_file(scratch / "pid", std::to_string(::getpid())); });
  once_at(Place::kBackward, 0, 5, [] { std::raise(SIGTERM); });
  once_at(Place::kUpdate, 0, 5, [&] {
    // Nothing shows that the other has voted. Should it be late, both simply stop together.
    std::this_thread::sleep_for(std::chrono::milliseconds(100));
    ::kill(std::stoi(read_file(scratch / "pid")), SIGTERM);
  });
  launch(2, 1, 2);
  for (Process& each : processes) EXPECT_EQ(each.wait(), exit_code::kStopped) << output();
  EXPECT_EQ(saved_step(), 6) << output();
}

TEST_F(Elastic, SavesAndAsksForARestartWhenALossLeavesTooFew) {
  once_at(Place::kBackward, 0, 5, die);
  launch(2, 2, 2);
  EXPECT_EQ(process(1).wait(), exit_code::kRestart) << output();
  EXPECT_THAT(saved_step(), testing::Optional(testing::AnyOf(4, 5)));
  expect_unharmed(2);
}

TEST_F(Elastic, TakesAFrozenRankBackWhenItWakes) {
  settings = kQuickHeartbeat;
  once_at(Place::kBackward, 0, 5, freeze);
  launch(3, 2, 3);
  ASSERT_TRUE(trains_on({1, 2}));
  process(0).signal(SIGCONT);
  expect_to_finish_on({1, 2, 0});
  EXPECT_THAT(process(0).err(), HasSubstr("has gone on without this process"));
}

TEST_F(Elastic, GoesOnWithoutARankThatHangs) {
  settings = {{"LIMBER_TIMEOUT_HEARTBEAT", "1"}, {"LIMBER_TIMEOUT_COLLECTIVE", "2"}};
  once_at(Place::kBackward, 1, 5, hang);
  launch(3, 2, 3);
  expect_to_finish_on({0, 2});
}

TEST_F(Elastic, FailsOnATrainersOwnException) {
  once_at(Place::kBackward, 2, 3, die);
  once_at(Place::kBackward, 1, 9, [] { throw Error("a bug"); });
  launch(3, 1, 3);
  EXPECT_EQ(process(1).wait(), exit_code::kFailed);
  EXPECT_EQ(process(0).wait(), exit_code::kRestart) << output();
  EXPECT_THAT(saved_step(), testing::Optional(testing::AnyOf(8, 9)));
}

TEST_F(Elastic, SavesAndAsksForARestartIfTheTrainerCannotRunTwice) {
  once_at(Place::kBackward, 2, 5, terminate);
  trainer = [this, calls = 0](Job& job) mutable {
    if (++calls > 1) throw Error("the data has been moved from");
    train(job);
  };
  launch(3, 1, 3);
  for (const int number : {0, 1}) EXPECT_EQ(process(number).wait(), exit_code::kRestart);
  EXPECT_THAT(output(), HasSubstr("the data has been moved from"));
  EXPECT_EQ(saved_step(), 6);
}

TEST_F(Elastic, KeepsALargeStateOutOfASwapThroughTwoLossesInAnEvaluation) {
  trainer = [](Job& job) {
    std::vector<char> state(5 << 20, 0);
    const auto saved = job.track("state", state);
    const Indices data{6};
    Gradients gradients(job, 1);
    DataLoader train(job, "train", data, {.batch_size = 3});
    EvalLoader test(job, "test", data, {.local_batch_size = 1});
    for ([[maybe_unused]] const int epoch : job.epochs(1)) {
      ++state.front();
      for (auto& step : train) {
        std::this_thread::sleep_for(std::chrono::seconds(1));  // which affords the marks' copies
        if (step.reduce(gradients)) ++state.back();
      }
      state.back() = static_cast<char>(-state.back());
      job.group().barrier();
      if (launch_rank() < 2) die();
      for ([[maybe_unused]] auto& step : test) continue;
      state.back() = static_cast<char>(-state.back());
    }
    EXPECT_EQ(state.front(), 1);
    EXPECT_EQ(state.back(), 2);
  };
  launch(3, 1, 3);
  EXPECT_EQ(process(2).wait(), 0) << output();
  EXPECT_THAT(process(2).err(), HasSubstr("going on after step 2"));
}

TEST_F(Elastic, SavesAChangeWhileASlowSetUpIsStillUnderWay) {
  once_at(Place::kBackward, 1, 5, terminate);
  trainer = [this, calls = 0](Job& job) mutable { ++calls > 1 ? hang() : train(job); };
  launch(2, 1, 2);
  EXPECT_TRUE(eventually([&] { return newest_checkpoint_step(directory) == 6; }));
}

TEST_F(Elastic, RedoesWhatALostRankHadToDoAfterTheLoop) {
  options.epochs = 1;
  trainer = [this](Job& job) {
    train(job);
    if (job.rank() == 0) write_file(scratch / "waiting", "");
    if (launch_rank() == 1) await_file(scratch / "waiting"), die();
    job.log("ended on {}", job.replicas());
  };
  launch(2, 1, 2);
  EXPECT_EQ(process(0).wait(), 0);
  EXPECT_THAT(process(0).out(), HasSubstr("ended on 1"));
  EXPECT_THAT(output(), Not(HasSubstr("trained nothing")));
}

TEST_F(Elastic, PrefersTheLastLoopsCheckpointToAnInexactStateInMemory) {
  trainer = [this](Job& job) {
    int changes = 0;
    const auto save = [&](std::ostream& out) {
      std::this_thread::sleep_for(std::chrono::milliseconds(60));  // too slow for a mark's copy
      out << changes << ' ' << std::string(8 << 20, 'x');
    };
    const auto saved = job.track("slow", save, [&](std::istream& in) { (in >> changes).seekg(0); });
    train(job);
    ++changes;
    if (launch_rank() == 0) die();
    job.group().barrier();
    EXPECT_EQ(changes, 1);
  };
  options.epochs = 1;
  launch(2, 1, 2);
  EXPECT_EQ(process(1).wait(), 0) << output();
}

TEST_F(Elastic, SaysSoWhenALossInAnUpdateLeavesNoValidState) {
  once_at(Place::kUpdate, 1, 9, die);
  hooks.emplace_back([](const Moment& moment) {
    if (moment.place == Place::kUpdate) moment.job.group().barrier();
  });
  launch(2, 1, 2);
  EXPECT_EQ(process(0).wait(), exit_code::kRestart);
  EXPECT_THAT(output(), AllOf(HasSubstr("call step.commit()"), HasSubstr("must start again")));

  processes.clear();
  once_at(Place::kBackward, 0, 1, terminate);
  once_at(Place::kBackward, 1, 5,
          [&] { EXPECT_TRUE(eventually([&] { return newest_checkpoint_step(directory) == 2; })); });
  launch(3, 1, 3);
  ASSERT_TRUE(trains_on({2}));
  EXPECT_THAT(output(), HasSubstr("steps 3 to 10 are repeated"));
}

}  // namespace
}  // namespace limber::test
