// `limber run` and `limber resize` on a job that resizes without a restart.

#include <regex>

#include "fixture.hpp"

namespace limber::test {
namespace {

class LiveLauncher : public ClusterTest {
 protected:
  void start(const Arguments& options, const Environment& environment = {}) {
    launcher.emplace(Arguments{program("limber"), "run", "--dir", directory} + options +
                         Arguments{"--"} + ledger(),
                     environment);
    launcher->await_output("audited");
  }

  /// Of all that it has started, in order.
  [[nodiscard]] std::vector<pid_t> pids() const {
    const std::string log = launcher->err();
    const std::regex started(R"(\(pid ([\d ]+)\))");
    std::vector<pid_t> all;
    for (std::sregex_iterator line(log.begin(), log.end(), started), end; line != end; ++line) {
      std::istringstream list((*line)[1]);
      for (pid_t pid = 0; list >> pid;) all.push_back(pid);
    }
    return all;
  }

  [[nodiscard]] Outcome resize(int replicas) const {
    return run_command({program("limber"), "resize", directory, std::to_string(replicas)});
  }

  void await(const std::string& text, int times) {
    ASSERT_TRUE(eventually([&] { return count_of(launcher->err(), text) >= times; }))
        << launcher->err();
  }

  void expect_to_finish_without_a_restart() {
    let_finish();
    EXPECT_EQ(launcher->wait(), 0) << launcher->err();
    EXPECT_THAT(launcher->err(), Not(HasSubstr("resuming after")));
    EXPECT_EQ(count_of(launcher->out(), "\n{\"steps\""), 1) << "rank 0's output has no mark";
  }

  std::optional<Process> launcher;
};

TEST_F(LiveLauncher, ReplacesLostRanksWhileItHasRestartsAndSparesTheOthers) {
  start({"-n", "3", "--min-replicas", "1", "--max-restarts", "2"});
  ::kill(pids()[0], SIGKILL);
  await("on 3 replicas", 2);
  ::kill(pids()[1], SIGTERM);
  await("on 3 replicas", 3);
  ::kill(pids()[3], SIGKILL);
  await("one replica fewer", 1);
  EXPECT_EQ(pids().size(), 5);
  EXPECT_EQ(::kill(pids()[2], 0), 0);
  expect_to_finish_without_a_restart();
}

TEST_F(LiveLauncher, StartsOrRetiresOnlyTheDifference) {
  start({"-n", "2", "--min-replicas", "1", "--max-replicas", "4"});
  for (const std::size_t replicas : {4, 1, 1, 3}) {
    EXPECT_EQ(resize(static_cast<int>(replicas)).status, 0) << launcher->err();
    EXPECT_EQ(read_elastic_status(directory).roster->members.size(), replicas);
  }
  EXPECT_THAT(resize(5).err, HasSubstr("it runs on 1 to 4 replicas"));
  EXPECT_EQ(pids().size(), 6);
  EXPECT_EQ(::kill(pids()[0], 0), 0);
  expect_to_finish_without_a_restart();
}

TEST_F(LiveLauncher, FollowsAJobThatOptsInByItsOwnSettings) {
  start({"-n", "2"}, {{"LIMBER_ELASTIC_MIN_REPLICAS", "1"}});
  ::kill(pids()[0], SIGKILL);
  await("one replica fewer", 1);
  expect_to_finish_without_a_restart();
}

TEST_F(LiveLauncher, RestartsTheJobWhenTooFewRemainAndStopsItWhole) {
  start({"-n", "2", "--min-replicas", "2", "--max-restarts", "2"});
  ::kill(pids()[1], SIGKILL);
  await("resuming after step", 1);
  for (const int index : {2, 3}) ::kill(pids()[index], SIGKILL);
  await("resuming after step", 2);
  launcher->signal(SIGTERM);
  EXPECT_EQ(launcher->wait(), exit_code::kStopped) << launcher->err();
}

TEST_F(LiveLauncher, CountsJoinersThatItDidNotStart) {
  start({"-n", "2", "--min-replicas", "1", "--max-replicas", "3"});
  Process stranger(ledger(), {{"LIMBER_DIR", directory}, {"LIMBER_ELASTIC_MIN_REPLICAS", "1"}});
  await("on 3 replicas", 1);
  EXPECT_EQ(resize(3).status, 0);
  EXPECT_EQ(pids().size(), 2);
  EXPECT_THAT(resize(1).err, HasSubstr("not started by `limber run`"));
  expect_to_finish_without_a_restart();
  EXPECT_EQ(stranger.wait(), 0);
}

TEST_F(LiveLauncher, ReportsAStopThatIsSavedAsOneDespiteAFrozenRank) {
  start({"-n", "3", "--min-replicas", "1"}, kQuickHeartbeat);
  ::kill(pids()[0], SIGSTOP);
  await("on 2 replicas", 1);
  launcher->signal(SIGTERM);
  EXPECT_EQ(launcher->wait(), exit_code::kStopped) << launcher->err();
  EXPECT_THAT(launcher->err(), HasSubstr("former rank 0 is frozen"));
}

TEST_F(LiveLauncher, RefusesBoundsThatCannotHold) {
  for (const Arguments& bounds :
       {Arguments{"--max-replicas", "3"}, Arguments{"--min-replicas", "3"},
        Arguments{"--min-replicas", "1", "--max-replicas", "1"}}) {
    const Outcome refused =
        run_command(Arguments{program("limber"), "run", "-n", "2", "--dir", directory} + bounds +
                    Arguments{"--", "true"});
    EXPECT_EQ(refused.status, exit_code::kBadUsage);
    EXPECT_THAT(refused.err, HasSubstr("-replicas is "));
  }
}

}  // namespace
}  // namespace limber::test
