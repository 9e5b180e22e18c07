#include <set>

#include "launcher_fixture.hpp"
#include "support/control_group.hpp"

namespace limber::test {
namespace {

using Supervision = Launcher;

TEST_F(Supervision, GivesEachRankItsPlaceAndItsArgumentsUnchanged) {
  const Outcome outcome = run_command(
      in_shell(fmt::format("cd {} && exec \"$@\"", job.path().string()),
               {program("limber"), "run", "-n", "2", "--dir", "new/job", "--", "sh", "-c",
                R"(echo "$LIMBER_RANK/$LIMBER_REPLICAS $LIMBER_DIR $#:$*$LIMBER_TERMINAL")", "sh",
                "[a,b]", "", "--", "-n", "inspect"}),
      {{"LIMBER_RANK", "9"}, {"LIMBER_TERMINAL", "1"}});
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  const std::string rest = fmt::format("/2 {}/new/job 5:[a,b]  -- -n inspect", job.path().string());
  EXPECT_THAT(lines_of(outcome.out),
              testing::UnorderedElementsAre("0" + rest, "[rank 1] 1" + rest));
}

TEST_F(Supervision, SharesTheCoresUnlessTheUserHasChosen) {
  const Arguments command = run(64, "[ $LIMBER_RANK != 0 ] || echo $OMP_NUM_THREADS");
  const int cores = std::stoi(run_command({"env", "-u", "OMP_NUM_THREADS", "nproc"}).out);
  EXPECT_THAT(std::stoi(run_command(in_shell("unset OMP_NUM_THREADS; exec \"$@\"", command)).out),
              AllOf(testing::Ge(1), testing::Le(std::max(1, cores / 64))));
  EXPECT_EQ(run_command(command, {{"OMP_NUM_THREADS", "17"}}).out, "17\n");
}

TEST_F(Supervision, StartsNoMoreThreadsThanTheQuotaOfAGroupAboveItAllows) {
  const auto group = ControlGroup::with_cores(1.5);
  if (!group.works() || usable_cores() < 2) GTEST_SKIP() << "needs root, CPU quotas and two cores";
  const std::string enter =
      fmt::format("echo 0 >{}; unset OMP_NUM_THREADS; exec \"$@\"", group.door().string());
  EXPECT_EQ(run_command(in_shell(enter, run(1, "echo $OMP_NUM_THREADS"))).out, "1\n");
}

TEST_F(Supervision, RefusesBadUsageByName) {
  const std::string dir = job.path();
  write_file(job / "file", "");
  const std::vector<std::pair<Arguments, std::string>> cases = {
      {{}, "`limber SUBCOMMAND --help`"},
      {{"frobnicate"}, "frobnicate"},
      {{"run", "--", "true"}, "--dir is required"},
      {{"run", "--dir", dir, "--"}, "PROGRAM is required"},
      {{"run", "--dir", dir + "/file", "--", "true"}, "must name a directory"},
      {{"run", "--dir", dir, "-n", "0", "--", "true"}, "--replicas is 0, but must be from 1"},
      {{"run", "--dir", dir, "-n", "1.5", "--", "true"}, "\"1.5\", but must be a whole number"},
      {{"run", "--dir", dir, "--grace", "nan", "--", "true"}, "--grace is nan"},
      {{"run", "--dir", dir, "--", dir + "/absent"}, "absent\": No such file"},
      {{"resize", dir, "100000"}, "N is 100000, but must be from 1 to 500"},
      {{"inspect", dir + "/absent"}, "must be a job's directory"},
      {{"inspect", dir, "--json", "--csv"}, "cannot be used together"},
  };
  for (auto [arguments, message] : cases) {
    arguments.insert(arguments.begin(), program("limber"));
    const Outcome outcome = run_command(arguments);
    EXPECT_EQ(outcome.status, 2) << message;
    EXPECT_THAT(outcome.err, HasSubstr(message));
  }
}

TEST_F(Supervision, ShowsItsVersionAndAnExampleOfEverySubcommand) {
  EXPECT_THAT(run_command({program("limber"), "--version"}).out,
              testing::MatchesRegex("limber [0-9.]+\n"));
  const std::string help = run_command({program("limber"), "--help"}).out;
  int subcommands = 0;
  for (const std::string& line : lines_of(help.substr(help.find("\n  run ")))) {
    if (!line.starts_with("  ") || line.starts_with("   ")) continue;
    const std::string name = line.substr(2, line.find(' ', 2) - 2);
    const std::string own = run_command({program("limber"), name, "--help"}).out;
    EXPECT_THAT(own.substr(own.find("Example:")), HasSubstr("limber " + name + " "));
    ++subcommands;
  }
  EXPECT_GE(subcommands, 3);
}

TEST_F(Supervision, AStopWaitsForALongSaveAndIsNotRestarted) {
  for (const int signal : {SIGTERM, SIGUSR1, SIGINT, SIGHUP}) {
    hold_saves();
    Process launcher(run(2, kFakeRank, {"--max-restarts", "5", "--grace", "0.001"}));
    await_ranks(2);
    launcher.signal(signal);
    launcher.await_output("rank 0 is saving");
    launcher.await_output("rank 1 is saving");
    release_saves();
    EXPECT_EQ(launcher.wait(), 143) << launcher.err();
    EXPECT_EQ(saved(1), fmt::format("one of 2, {} interrupts", signal == SIGINT ? 1 : 0));
    EXPECT_EQ(count_of(launcher.err(), "started"), 1);
  }
}

TEST_F(Supervision, AStopWaitsForATrainerWhoseWrapperDiesOfIt) {
  hold_saves();
  Process launcher(run(1, "\"$0\"; echo never"));
  const pid_t trainer = await_pid("pid0");
  const std::string wrapper = process_status(trainer, "PPid");
  launcher.signal(SIGTERM);
  launcher.await_output("is saving");
  ASSERT_TRUE(eventually([&] { return process_status(std::stoi(wrapper), "State").empty(); }));
  release_saves();
  EXPECT_EQ(launcher.wait(), 143);
  EXPECT_THAT(saved(0), HasSubstr("one of 1"));
}

TEST_F(Supervision, AStopReachesATrainerWhoseWrapperKeepsItToItself) {
  Process launcher(run(1, "trap : TERM; \"$0\"; exit", {"--stop-timeout", "20"}));
  await_ranks(1);
  launcher.signal(SIGTERM);
  EXPECT_EQ(launcher.wait(), 143) << launcher.err();
  EXPECT_THAT(saved(0), HasSubstr("one of 1"));
}

TEST_F(Supervision, ATrainerIsStoppedOrKilledWithItsWrapper) {
  for (const int signal : {SIGTERM, SIGKILL}) {
    hold_saves();
    Process launcher(run(2, "\"$0\"; exit"));
    const pid_t trainer = await_ranks(2)[1];
    ::kill(std::stoi(process_status(trainer, "PPid")), signal);
    // Rank 0 keeps the launch going, so this is not the sweep at its end.
    if (signal == SIGTERM) {
      launcher.await_output("rank 1 is saving");
    } else {
      EXPECT_TRUE(eventually([&] { return !alive(trainer); }, Seconds(20)));
    }
    release_saves();
    EXPECT_EQ(launcher.wait(), 128 + signal);
  }
}

TEST_F(Supervision, AStopThatNeverEndsHasADeadline) {
  hold_saves();
  for (const char* script : {kFakeRank, "\"$0\"; exit"}) {
    Process launcher(run(1, script, {"--stop-timeout", "0.05"}));
    await_ranks(1);
    launcher.signal(SIGTERM);
    // Sooner than the launcher gives up on a process that will not die.
    EXPECT_EQ(launcher.wait(Seconds(20)), 75);
    EXPECT_THAT(launcher.err(), HasSubstr("rank 0 has not ended in time"));
  }
}

TEST_F(Supervision, AFailureOutranksTheSurvivorsWhoGetToSave) {
  for (const int code : {1, 2}) {
    hold_saves();
    Process launcher(run(2,
                         fmt::format(R"([ $LIMBER_RANK = 0 ] && exec "$0"; "$0"; exit {})", code),
                         {"--max-restarts", "5"}));
    const auto ranks = await_ranks(2);
    ::kill(ranks[0], SIGUSR2);
    launcher.await_output("rank 0 is saving");
    ::kill(ranks[1], SIGKILL);
    launcher.await_output(fmt::format("rank 1 exited with code {}", code));
    release_saves();
    EXPECT_EQ(launcher.wait(), code);
    EXPECT_THAT(launcher.err(), HasSubstr("rank 0 exited with code 75"));
    EXPECT_EQ(count_of(launcher.err(), "started"), 1);
  }
}

TEST_F(Supervision, RanksThatWaitForAFailedPeerAreToldToLeave) {
  EXPECT_EQ(run_command(run(3, "[ $LIMBER_RANK = 1 ] && exit 2; exec sleep 1000")).status, 2);
}

TEST_F(Supervision, ASurvivorThatOutlastsItsGraceIsKilled) {
  hold_saves();
  Process launcher(run(2, kFakeRank, {"--grace", "0.05"}));
  ::kill(await_ranks(2)[0], SIGKILL);
  EXPECT_EQ(launcher.wait(), 75);
  EXPECT_THAT(launcher.err(), AllOf(HasSubstr("rank 0 died of signal 9"),
                                    HasSubstr("rank 1 has not ended in time")));
}

TEST_F(Supervision, AFrozenRankIsKilledOnceItsPeersHaveLeft) {
  Process launcher(run(2, kFakeRank, {"--grace", "1000", "--freeze-timeout", "1000"}));
  const auto ranks = await_ranks(2);
  ::kill(ranks[0], SIGSTOP);
  ::kill(ranks[1], SIGUSR2);
  EXPECT_EQ(launcher.wait(), 75);
  EXPECT_THAT(launcher.err(), HasSubstr("rank 0 is frozen"));
}

TEST_F(Supervision, AWhollyFrozenJobIsRestartedEvenInsideWrappers) {
  for (const int replicas : {1, 2}) {
    Process launcher(
        run(replicas, "\"$0\"; exit", {"--freeze-timeout", "0.1", "--max-restarts", "1"}));
    const auto frozen = await_ranks(replicas);
    for (const pid_t rank : frozen) ::kill(rank, SIGSTOP);
    await_ranks(replicas);
    EXPECT_FALSE(alive(frozen.back()));
    launcher.signal(SIGTERM);
    EXPECT_EQ(launcher.wait(), 143);
  }
}

TEST_F(Supervision, RestartsAfterALossAStopOrAKillWithANewLaunchId) {
  Process launcher(run(1, "echo id $LIMBER_LAUNCH_ID; exec \"$0\"", {"--max-restarts", "3"}));
  for (const int signal : {SIGUSR2, SIGTERM, SIGKILL, SIGKILL}) ::kill(await_pid("pid0"), signal);
  EXPECT_EQ(launcher.wait(), 128 + SIGKILL);
  EXPECT_THAT(launcher.err(),
              AllOf(HasSubstr("restart 1 of 3 in 0.1 s"), HasSubstr("restart 3 of 3 in 0.4 s")));
  std::set<std::string> ids;
  for (const std::string& line : lines_of(launcher.out())) {
    if (line.starts_with("id ")) ids.insert(line);
  }
  EXPECT_EQ(ids.size(), 4);
}

TEST_F(Supervision, GivesUpOnlyOnAJobThatMakesNoProgress) {
  const Outcome stalled =
      run_command(run(1, "exit 75", {"--max-restarts", "1000", "--max-stalled-restarts", "2"}));
  EXPECT_EQ(stalled.status, 75);
  EXPECT_EQ(count_of(stalled.err, "started"), 3);
  EXPECT_THAT(stalled.err, HasSubstr("no progress"));

  const Outcome advancing = run_command(
      run(1, "exec \"$0\" advance", {"--max-restarts", "3", "--max-stalled-restarts", "1"}));
  EXPECT_EQ(advancing.status, 75);
  EXPECT_EQ(count_of(advancing.err, "started"), 4);
}

TEST_F(Supervision, AStopDuringTheBackOffPreventsTheRestart) {
  Process launcher(run(1, "exit 75", {"--max-restarts", "1000", "--max-stalled-restarts", "1000"}));
  launcher.await_output("restart 2 of");
  launcher.signal(SIGTERM);
  EXPECT_THAT(launcher.wait(), testing::AnyOf(143, 75));  // 75 if it came during a launch
}

TEST_F(Supervision, LeavesNoDescendantHoweverItEnds) {
  const std::string script = R"sh(
      (env -i setsid sh -c 'trap "" TERM; echo $$ > "$0"; exec sleep 1000' "$LIMBER_DIR/daemon" &)
      exec "$0")sh";
  for (const std::string victim : {"nobody", "launcher", "launcher's group", "supervisor"}) {
    Process launcher(run(1, script));
    const pid_t rank = await_pid("pid0");
    const pid_t daemon = await_pid("daemon");
    const pid_t supervisor = std::stoi(process_status(rank, "PPid"));
    if (victim == "nobody") launcher.signal(SIGTERM);
    if (victim == "launcher") launcher.signal(SIGKILL);
    if (victim == "launcher's group") ::kill(-launcher.pid(), SIGKILL);
    if (victim == "supervisor") ::kill(supervisor, SIGKILL);
    launcher.wait();
    EXPECT_TRUE(eventually([&] { return !alive(rank) && !alive(daemon) && !alive(supervisor); }))
        << "after killing " << victim;
  }
}

TEST_F(Supervision, RefusesASecondLauncherButSucceedsAFrozenOne) {
  Process first(run(1, kFakeRank, {"--max-restarts", "5"}));
  const pid_t rank = await_pid("pid0");
  const Outcome second = run_command(run(1, "echo ran"));
  EXPECT_EQ(second.status, 2);
  EXPECT_THAT(second.err, HasSubstr("in use by a running job"));
  EXPECT_EQ(second.out, "");

  const pid_t supervisor = std::stoi(process_status(rank, "PPid"));
  ::kill(supervisor, SIGSTOP);
  EXPECT_EQ(run_command(run(1, "echo ran")).out, "ran\n");
  ::kill(supervisor, SIGCONT);
  for (pid_t next = rank; first.running();) {
    ::kill(next, SIGUSR2);
    ASSERT_TRUE(eventually([&] { return !first.running() || !read_file(job / "pid0").empty(); }));
    if (first.running()) next = await_pid("pid0");
  }
  EXPECT_THAT(first.err(), HasSubstr("not restarting"));
}

class Resize : public Launcher {
 protected:
  Arguments resize(int replicas, const std::string& timeout = "100") {
    return {program("limber"),        "resize",    job.path(),
            std::to_string(replicas), "--timeout", timeout};
  }
};

TEST_F(Resize, SavesAndRelaunchesWithoutUsingARestart) {
  Process launcher(run(2, kFakeRank));
  await_ranks(2);
  int previous = 2;
  for (const int replicas : {3, 1, 2}) {
    hold_saves();
    Process request(resize(replicas));
    launcher.await_output(fmt::format("resizing from {} to {}", previous, replicas));
    EXPECT_TRUE(request.running());
    release_saves();
    EXPECT_EQ(request.wait(), 0) << request.err();
    EXPECT_THAT(saved(0), HasSubstr(fmt::format("of {}", previous)));
    await_ranks(replicas);
    previous = replicas;
  }
  EXPECT_EQ(run_command(resize(2)).status, 0);
  launcher.signal(SIGTERM);
  EXPECT_EQ(launcher.wait(), 143);
  EXPECT_EQ(count_of(launcher.err(), "started"), 4);
}

TEST_F(Resize, ServesSimultaneousRequestsInTurn) {
  Process launcher(run(1, kFakeRank));
  await_ranks(1);
  Process first(resize(2));
  Process second(resize(3));
  EXPECT_EQ(first.wait(), 0);
  EXPECT_EQ(second.wait(), 0);
  launcher.await_output("started 2 replicas");
  launcher.await_output("started 3 replicas");
  launcher.signal(SIGTERM);
  EXPECT_EQ(launcher.wait(), 143);
}

TEST_F(Resize, SaysWhenNothingSupervisesTheDirectory) {
  for (int attempt = 0; attempt < 2; ++attempt) {
    const Outcome outcome = run_command(resize(2));
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.err, HasSubstr("no `limber run` supervises " + job.path().string()));
    run_command(run(1, "true"));
  }
}

TEST_F(Resize, FailsWhenTheLauncherIsStoppedOrKilledMeanwhile) {
  for (const int signal : {SIGTERM, SIGKILL}) {
    hold_saves();
    Process launcher(run(1, kFakeRank));
    await_ranks(1);
    Process request(resize(2));
    launcher.await_output("is saving");
    launcher.signal(signal);
    if (signal == SIGTERM) {
      launcher.await_output("stopping");
      release_saves();
    }
    EXPECT_EQ(request.wait(), 1);
    EXPECT_THAT(request.err(), HasSubstr(signal == SIGTERM ? "ended with code 143" : "has ended"));
  }
}

TEST_F(Resize, HasADeadline) {
  hold_saves();
  Process launcher(run(1, kFakeRank));
  await_ranks(1);
  const Outcome outcome = run_command(resize(2, "0.2"));
  EXPECT_EQ(outcome.status, 1);
  EXPECT_THAT(outcome.err, HasSubstr("after 0.2 s"));
}

}  // namespace
}  // namespace limber::test
