// Tracked states that are new, missing, tracked late, or changed by a step that never completes.

#include <limits>

#include "faults/fixture.hpp"

namespace limber::test {
namespace {

using States = Faults;

/// The ledger, beside a state that counts steps before their reduction, as batch norm would.
Trainer with_early_counter(TrackOptions options, const Hook& fault, bool audit = true) {
  return [=](Job& job) {
    int counter = 0;
    const auto saved = job.track("counter", counter, options);
    const auto count = [&](const Moment& moment) {
      if (moment.place == Place::kBackward) ++counter;
      fault(moment);
    };
    train_ledger(job, {.at = count, .audit = audit});
    job.log("counter {}, restored {}", counter, saved.restored());
  };
}

void no_fault(const Moment& /*moment*/) {}

TEST_F(States, RollbackUndoesTheStepInWhichAPeerWasLost) {
  const auto lose_peer = [&](const Moment& moment) {
    at(Place::kBackward, 1, 9, [&] { write_file(scratch / "counted", ""); })(moment);
    at(Place::kBackward, 0, 9, [&] {
      await_file(scratch / "counted");
      die();
    })(moment);
  };
  for (const bool rollback : {true, false}) {
    directory = scratch / std::to_string(static_cast<int>(rollback));
    std::filesystem::remove(scratch / "counted");
    ASSERT_TRUE(
        start(2, with_early_counter({.rollback = rollback}, lose_peer)).all_exit_with(75, 0));
    Cluster job = start(2, with_early_counter({.rollback = rollback}, no_fault));
    ASSERT_TRUE(job.all_exit_with(0));
    EXPECT_THAT(job[0].out(), HasSubstr(rollback ? "counter 32," : "counter 33,"));
  }
}

TEST_F(States, RollbackUndoesASkippedStep) {
  const auto spoil = [](const Moment& moment) {
    at(Place::kBackward, 1, 3,
       [&] { moment.gradient[0] = std::numeric_limits<float>::quiet_NaN(); })(moment);
  };
  Cluster job = start(2, with_early_counter({.rollback = true}, spoil, false));
  ASSERT_TRUE(job.all_exit_with(0));
  EXPECT_THAT(job[0].out(), HasSubstr("counter 31,"));
}

TEST_F(States, AHalfDoneUpdateIsNeverSaved) {
  train_until(5);
  const auto lose_peer = [](const Moment& moment) {
    at(Place::kUpdate, 0, 9, [&] { moment.job.group().barrier(); })(moment);
    at(Place::kUpdate, 1, 9, die)(moment);
  };
  Cluster job = start(2, {.at = lose_peer});
  ASSERT_TRUE(job.all_exit_with(75, 1));
  EXPECT_THAT(job[0].err(), HasSubstr("its update may be half done"));
  EXPECT_EQ(saved_step(), 5);
  expect_unharmed(2);
}

TEST_F(States, OneThatTheCheckpointLacksIsNamedUnlessOptional) {
  train_until(5);
  const auto before = saved_files();
  Cluster refused = start(2, with_early_counter({}, no_fault));
  EXPECT_TRUE(refused.all_exit_with(2));
  EXPECT_THAT(refused[1].err(), HasSubstr("the checkpoint has no state \"counter\""));
  EXPECT_EQ(saved_files(), before);

  Cluster job = start(2, with_early_counter({.optional = true}, no_fault));
  ASSERT_TRUE(job.all_exit_with(0));
  EXPECT_THAT(job[0].out(), HasSubstr("counter 27, restored false"));
}

TEST_F(States, OneWhoseHandleEndedIsNoLongerSaved) {
  const auto warm_up_then_train = [](TrackOptions options) {
    return [=](Job& job) {
      int warm_up = 0;
      {
        const auto saved = job.track("warm-up", warm_up, options);
      }
      train_ledger(job, {});
    };
  };
  ASSERT_TRUE(start(2, warm_up_then_train({})).all_exit_with(0));
  Cluster rerun = start(2, warm_up_then_train({}));
  EXPECT_TRUE(rerun.all_exit_with(0));
  EXPECT_THAT(rerun[0].err(), HasSubstr("state \"warm-up\" starts afresh"));
  Cluster quiet = start(2, warm_up_then_train({.optional = true}));
  EXPECT_TRUE(quiet.all_exit_with(0));
  EXPECT_THAT(quiet[0].err(), testing::Not(HasSubstr("starts afresh")));
}

TEST_F(States, OneOfAnotherTypeIsNamed) {
  train_until(5);
  Cluster job = start(2, [](Job& own) {
    int ledger = 0;
    const auto saved = own.track("ledger", ledger);
  });
  EXPECT_TRUE(job.all_exit_with(1));
  EXPECT_THAT(job[0].err(), HasSubstr("cannot load state \"ledger\""));
}

TEST_F(States, ThoseNotTrackedYetAreCarriedIntoTheNextCheckpoint) {
  const Trainer stop = with_early_counter({}, at(Place::kBackward, 1, 4, [] { raise(SIGTERM); }));
  ASSERT_TRUE(start(2, stop).all_exit_with(143));
  train_until(10);  // which knows nothing of the counter
  Cluster job = start(2, with_early_counter({}, no_fault));
  ASSERT_TRUE(job.all_exit_with(0));
  EXPECT_THAT(job[0].out(), HasSubstr("counter 27, restored true"));
}

TEST_F(States, ALossBeforeEverythingIsTrackedLosesNothing) {
  const auto die_early = [](Job& job) {
    if (job.rank() == 0) die();
    train_ledger(job, {});
  };
  ASSERT_TRUE(start(2, die_early).all_exit_with(75, 0));
  EXPECT_EQ(saved_step(), std::nullopt);
  train_until(5);
  ASSERT_TRUE(start(2, die_early).all_exit_with(75, 0));
  expect_unharmed(2);
}

TEST_F(States, OneFirstTrackedAfterALoopIsNewToTheCheckpointAtItsEnd) {
  const auto two_stages = [](bool crash, bool by_break) {
    return [=](Job& job) {
      for (const int epoch : job.epochs(2)) {
        if (by_break && epoch == 1) break;
      }
      if (crash) die();
      int head = 0;
      const auto saved = job.track("head", head);
      for (const int epoch : job.epochs(4)) head += epoch;
      job.log("head {}", head);
    };
  };
  for (const bool by_break : {false, true}) {
    directory = scratch / std::to_string(static_cast<int>(by_break));
    ASSERT_TRUE(start(1, two_stages(true, by_break)).all_exit_with(-SIGKILL));
    Cluster job = start(1, two_stages(false, by_break));
    EXPECT_TRUE(job.all_exit_with(0));
    EXPECT_THAT(job.output(), AllOf(HasSubstr("resuming"), HasSubstr("head 5")));
  }
}

TEST_F(States, OneTrackedBetweenLoopsIsMissedOnceTheSecondHasBegun) {
  const auto two_stages = [](bool with_head) {
    return [=](Job& job) {
      for (const int epoch : job.epochs(1)) job.log("epoch {}", epoch);
      int head = 0;
      const auto saved = with_head ? std::optional(job.track("head", head)) : std::nullopt;
      for (const int epoch : job.epochs(3)) job.log("epoch {}", epoch);
    };
  };
  ASSERT_TRUE(start(1, two_stages(false)).all_exit_with(0));
  EXPECT_TRUE(start(1, two_stages(true)).all_exit_with(2));
}

}  // namespace
}  // namespace limber::test
