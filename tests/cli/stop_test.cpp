#include "cli/control_fixture.hpp"
#include "limber/checkpoint/internal/lease_watch.hpp"
#include "limber/checkpoint/internal/survey.hpp"

namespace limber::test {
namespace {

class Stop : public Control {
 protected:
  void expect_saved(const Outcome& stop) const {
    EXPECT_EQ(stop.status, 0) << stop.err;
    const std::int64_t step = newest_checkpoint_step(directory).value_or(-1);
    EXPECT_EQ(stop.out, fmt::format("the job has stopped at step {0}; step {0} is saved\n", step));
    EXPECT_EQ(state(), "stopped");
  }

  [[nodiscard]] bool is_told() const {
    return eventually([&] { return generation_told_to_stop(directory).has_value(); });
  }
};

TEST_F(Stop, SavesRanksStartedByHandAndSparesTheNextLaunch) {
  Cluster first(3, directory, ledger());
  ASSERT_TRUE(trains_on(3));
  expect_saved(run_command(limber("stop")));
  EXPECT_TRUE(first.all_exit_with(143));

  const Outcome again = run_command(limber("stop"));
  EXPECT_EQ(again.status, 0);
  EXPECT_THAT(again.out, HasSubstr("had already stopped"));

  Cluster second(2, directory, ledger());
  ASSERT_TRUE(trains_on(2));
  let_finish();
  EXPECT_TRUE(second.all_exit_with(0));
}

TEST_F(Stop, EndsWithTheCodeThatTheLauncherNeedsButASignalDoesNot) {
  const std::vector<std::pair<Environment, int>> launchers{
      {{{"LIMBER_STOP_CODE", "3"}}, 3},
      {{{"TORCHELASTIC_MAX_RESTARTS", "2"}, {"TORCHELASTIC_RESTART_COUNT", "1"}}, 0},
      {{{"TORCHELASTIC_MAX_RESTARTS", "2"}, {"TORCHELASTIC_RESTART_COUNT", "2"}}, 143}};
  for (const auto& [environment, code] : launchers) {
    Cluster job(2, directory, ledger(), environment);
    ASSERT_TRUE(trains_on(2));
    expect_saved(run_command(limber("stop")));
    EXPECT_TRUE(job.all_exit_with(code));
  }
  // The last order is still there, since no rank 0 comes.
  Process early(ledger(), as_rank(1, 2, directory,
                                  {{"LIMBER_STOP_CODE", "3"}, {"LIMBER_TIMEOUT_START", "0.1"}}));
  EXPECT_EQ(early.wait(), 75);
  Cluster signalled(1, directory, ledger(), {{"LIMBER_STOP_CODE", "3"}});
  ASSERT_TRUE(trains_on(1));
  signalled[0].signal(SIGTERM);
  EXPECT_TRUE(signalled.all_exit_with(143));
  EXPECT_TRUE(Cluster(1, directory, ledger(), {{"LIMBER_STOP_CODE", "256"}}).all_exit_with(2));
}

TEST_F(Stop, KeepsLimberRunFromRestarting) {
  for (const int code : {143, 3}) {
    Process launcher(supervised({"-n", "2", "--max-restarts", "9"}, ledger()),
                     {{"LIMBER_STOP_CODE", code == 143 ? "" : "3"}});
    ASSERT_TRUE(trains_on(2));
    expect_saved(run_command(limber("stop")));
    EXPECT_EQ(launcher.wait(), code);
    EXPECT_THAT(launcher.err(), Not(HasSubstr("restart")));
  }
}

TEST_F(Stop, EndsALauncherWhoseRanksKeepDying) {
  Process launcher(supervised({"--max-restarts", "99", "--max-stalled-restarts", "99"},
                              {"sh", "-c", "exit 75"}));
  launcher.await_output("restart 4 of");
  EXPECT_EQ(run_command(limber("stop")).out, "the job has stopped at step 0; nothing is saved\n");
  EXPECT_EQ(launcher.wait(), 143);
}

TEST_F(Stop, EndsALaunchThatWaitsForItsRanks) {
  Process alone(ledger(), as_rank(0, 2, directory));
  ASSERT_TRUE(comes_to("running: starting"));
  EXPECT_EQ(run_command(limber("stop")).status, 0);
  EXPECT_EQ(alone.wait(), 143);
  EXPECT_EQ(state(), "stopped");
}

TEST_F(Stop, OutlastsTheRank0OfAJobThatResizes) {
  Cluster job(3, directory, ledger(),
              {{"LIMBER_ELASTIC_MIN_REPLICAS", "1"}, {"LIMBER_STOP_CODE", "3"}});
  ASSERT_TRUE(trains_on(3));
  job[0].signal(SIGSTOP);
  Process stop(limber("stop"));
  ASSERT_TRUE(is_told());
  // The order alone must do it.
  stop.signal(SIGSTOP);
  job[0].signal(SIGKILL);
  EXPECT_TRUE(job.all_exit_with(3, /*except=*/0));
  stop.signal(SIGCONT);
  expect_saved({stop.wait(), stop.out(), stop.err()});
  EXPECT_EQ(status()["replicas"], 2);
}

TEST_F(Stop, EndsAJobThatResizesWithTheJoinersThatOthersStarted) {
  Process launcher(supervised(
      {"-n", "2", "--min-replicas", "1", "--max-replicas", "3", "--max-restarts", "9"}, ledger()));
  ASSERT_TRUE(trains_on(2));
  Process joiner(ledger(), {{"LIMBER_DIR", directory},
                            {"LIMBER_ELASTIC_MIN_REPLICAS", "1"},
                            {"LIMBER_ELASTIC_MAX_REPLICAS", "3"}});
  ASSERT_TRUE(trains_on(3)) << joiner.err();
  expect_saved(run_command(limber("stop")));
  EXPECT_EQ(launcher.wait(), 143);
  EXPECT_EQ(joiner.wait(), 143);
}

TEST_F(Stop, FailsIfTheJobDiesOrIsSlowAndLeavesItsSuccessorAlone) {
  const Arguments stuck{program("ledger_trainer"), "step_us=1000000000"};
  Cluster first(1, directory, stuck);
  first[0].await_output("starting at step 0");
  first[0].signal(SIGSTOP);
  EXPECT_THAT(run_command(limber("stop", {"--timeout", "0.05"})).err,
              HasSubstr("has not stopped within"));
  first[0].signal(SIGKILL);
  first[0].wait();

  for (const bool succeeded : {false, true}) {
    Cluster doomed(1, directory, stuck);
    doomed[0].await_output("starting at step 0");
    doomed[0].signal(SIGSTOP);
    Process stop(limber("stop"));
    ASSERT_TRUE(is_told());
    if (succeeded) stop.signal(SIGSTOP);
    doomed[0].signal(SIGKILL);
    if (!succeeded) {
      EXPECT_EQ(stop.wait(), 1);
      EXPECT_THAT(stop.err(), HasSubstr("the job has failed (killed) at step 0; nothing is saved"));
      continue;
    }
    Cluster later(1, directory, ledger());
    ASSERT_TRUE(trains_on(1));
    stop.signal(SIGCONT);
    EXPECT_EQ(stop.wait(), 1);
    EXPECT_THAT(stop.err(), HasSubstr("another launch has begun"));
    EXPECT_TRUE(trains_on(1));
  }
}

}  // namespace
}  // namespace limber::test
