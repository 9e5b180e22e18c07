// Several launches in one directory: rivals, ranks that wake late, and those of `limber run`.

#include <sstream>
#include <thread>

#include "faults/fixture.hpp"

namespace limber::test {
namespace {

using Launches = Faults;

TEST_F(Launches, ASecondLiveJobIsRefusedAndTheFirstGoesOn) {
  Cluster first = start(2, {.at = at(Place::kBackward, 0, 3, [&] { await_file(scratch / "go"); })});
  first[0].await_output("starting at");
  Process second = start_rank(0, 1);
  EXPECT_EQ(second.wait(), 2);
  EXPECT_THAT(second.err(), HasSubstr("is in use by a running job"));
  write_file(scratch / "go", "");
  EXPECT_TRUE(first.all_exit_with(0));
}

TEST_F(Launches, AJobFrozenInASaveCannotPublishOrPruneAfterATakeover) {
  train_until(5);
  const auto freeze_in_stop = [&] {
    before_each_sync([&] {
      if (create_directory(scratch / "froze")) freeze();
    });
    std::raise(SIGTERM);
  };
  Cluster old = start(2, {.at = at(Place::kBackward, 0, 20, freeze_in_stop)},
                      {{"LIMBER_CHECKPOINT_KEEP", "1"}});
  await_frozen(old[0]);
  old[1].signal(SIGSTOP);

  Cluster successor = start(2, {.at = at(Place::kBackward, 1, 8, die)}, kQuickHeartbeat);
  ASSERT_TRUE(successor.all_exit_with(75, 1));
  EXPECT_THAT(successor[0].err(), HasSubstr("over from generation 2"));
  const auto before = saved_files();
  for (const int rank : {0, 1}) old[rank].signal(SIGCONT);
  EXPECT_TRUE(old.all_exit_with(1));
  EXPECT_EQ(saved_files(), before);
  expect_unharmed(2);
}

TEST_F(Launches, AnAddressThatAnEarlierLaunchPublishesLateIsReplaced) {
  Process first = start_rank(0, 2);
  await_file(directory / "rendezvous.json");
  write_file(directory / "rendezvous.json", R"({"generation": 0, "launch_id": "earlier"})");
  Process second = start_rank(1, 2, {{"LIMBER_TIMEOUT_START", "20"}});
  ASSERT_EQ(second.wait(), 0) << second.err();
  EXPECT_EQ(first.wait(), 0);
}

TEST_F(Launches, ARankThatWakesLateCannotDisturbTheNextLaunch) {
  Cluster old = start(2, {.at = at(Place::kBackward, 0, 5, freeze)}, kQuickHeartbeat);
  ASSERT_TRUE(old.all_exit_with(75, 0));
  Cluster successor = start(
      2, {.at = at(Place::kBackward, 0, 9, [&] { await_file(scratch / "go"); })}, kQuickHeartbeat);
  successor[0].await_output("resuming after step 5,");
  const auto before = checkpoints();
  old[0].signal(SIGCONT);
  EXPECT_EQ(old[0].wait(), 1);
  EXPECT_THAT(old[0].err(), HasSubstr("later launch"));
  EXPECT_EQ(checkpoints(), before);
  write_file(scratch / "go", "");
  EXPECT_TRUE(successor.all_exit_with(0));
}

TEST_F(Launches, AJobWhoseDirectoryWasDeletedLeavesItsSuccessorAlone) {
  const std::filesystem::path resume = scratch / "resume";
  // Training on, stopping and losing a peer each lead to a different kind of save.
  for (const int signal : {0, SIGTERM, SIGKILL}) {
    directory = scratch / std::to_string(signal);
    std::filesystem::remove(resume);
    const auto pause = [&](const Moment& moment) {
      at(Place::kBackward, 1, 20, [&] {
        std::filesystem::rename(directory, directory.string() + ".old");
        std::puts("deleted");
        std::fflush(stdout);
        await_file(resume);
        std::raise(signal);
      })(moment);
    };
    Cluster old = start(2, {.epochs = 100'000, .at = pause});
    old[1].await_output("deleted");
    train_until(5);
    const auto before = saved_files();
    write_file(resume, "");
    EXPECT_EQ(old[0].wait(), 1);
    EXPECT_THAT(old[0].err(), HasSubstr("a later launch has taken"));
    old[1].wait();
    EXPECT_EQ(saved_files(), before);
  }
}

TEST_F(Launches, ARankWithAnotherLaunchIdCannotJoin) {
  Process host = start_rank(0, 2, {{"LIMBER_LAUNCH_ID", "new"}});
  await_file(directory / "rendezvous.json");
  Process late = start_rank(1, 2, {{"LIMBER_LAUNCH_ID", "old"}, {"LIMBER_TIMEOUT_START", "1"}});
  EXPECT_EQ(late.wait(), 75);
  EXPECT_EQ(start_rank(1, 2, {{"LIMBER_LAUNCH_ID", "new"}}).wait(), 0);
  EXPECT_EQ(host.wait(), 0);
}

TEST_F(Launches, ARankFrozenWhileJoiningCannotJoinTheNextLaunch) {
  Process old_host = start_rank(0, 3, kQuickHeartbeat);
  // Once a twin has been turned away, the other is known to be in.
  Process one = start_rank(1, 3, kQuickHeartbeat);
  Process twin = start_rank(1, 3, kQuickHeartbeat);
  ASSERT_TRUE(eventually([&] { return !one.running() || !twin.running(); }));
  Process& late = one.running() ? one : twin;
  late.signal(SIGSTOP);
  old_host.signal(SIGKILL);
  old_host.wait();

  Process host = start_rank(0, 3);
  Process third = start_rank(2, 3);
  std::this_thread::sleep_for(Seconds(1.5));  // the freeze outlasts the heartbeat timeout
  late.signal(SIGCONT);
  ASSERT_EQ(late.wait(), 75) << late.err();
  EXPECT_THAT(late.err(), HasSubstr("was frozen"));
  EXPECT_EQ(start_rank(1, 3).wait(), 0);
  EXPECT_EQ(host.wait(), 0);
}

class Supervised : public Faults {
 protected:
  Process launch(const Arguments& options, Environment environment = {}) {
    Arguments command = {program("limber"), "run", "-n", "2", "--dir", directory};
    command.insert(command.end(), options.begin(), options.end());
    command.insert(command.end(), {"--", program("ledger_trainer"), "epochs=1000000",
                                   "step_us=1000", "until=" + (scratch / "enough").string()});
    environment.emplace("LIMBER_CHECKPOINT_EVERY_STEPS", "5");
    return Process(command, environment);
  }

  void await_progress() {
    const auto before = saved_step();
    ASSERT_TRUE(eventually([&] { return saved_step() > before; }));
  }

  /// The ranks of the launcher's `count`th launch, once they have saved something.
  std::vector<pid_t> await_launch(const Process& launcher, int count) {
    std::size_t at = 0;
    for (int seen = 0; seen < count; ++seen) {
      const auto find = [&] { return launcher.err().find("(pid ", at); };
      if (!eventually([&] { return find() != std::string::npos; })) throw Error(launcher.err());
      at = find() + std::strlen("(pid ");
    }
    await_progress();
    std::istringstream line(launcher.err().substr(at));
    return {std::istream_iterator<pid_t>(line), {}};
  }

  void expect_finish(Process& launcher) {
    write_file(scratch / "enough", "");
    EXPECT_EQ(launcher.wait(), 0) << launcher.err();
    EXPECT_THAT(launcher.out(), HasSubstr("\"applied\""));
  }
};

TEST_F(Supervised, RestartsAfterAKillAStopAndAFreeze) {
  Environment environment = kQuickHeartbeat;
  // The launcher's SIGTERM can end rank 0 in its leak check, whose helper then dies of SIGKILL.
  environment["ASAN_OPTIONS"] = "detect_leaks=0";
  Process launcher = launch({"--max-restarts", "3"}, environment);
  ::kill(await_launch(launcher, 1).at(0), SIGKILL);
  ::kill(await_launch(launcher, 2).at(1), SIGTERM);
  ::kill(await_launch(launcher, 3).at(0), SIGSTOP);
  await_launch(launcher, 4);
  expect_finish(launcher);
  EXPECT_THAT(launcher.err(),
              AllOf(HasSubstr("code 75; restart 1"), HasSubstr("code 143; restart 2"),
                    HasSubstr("code 75; restart 3")));
}

TEST_F(Supervised, GivesUpAfterItsRestarts) {
  Process launcher = launch({"--max-restarts", "1"});
  for (const int count : {1, 2}) ::kill(await_launch(launcher, count).at(1), SIGKILL);
  EXPECT_EQ(launcher.wait(), 75);
  EXPECT_THAT(launcher.err(), HasSubstr("giving up after 1 restart"));
}

TEST_F(Supervised, DoesNotRestartWhenItWasToldToStop) {
  Process launcher = launch({"--max-restarts", "5"});
  await_launch(launcher, 1);
  launcher.signal(SIGTERM);
  EXPECT_EQ(launcher.wait(), 143);
  EXPECT_THAT(launcher.err(), AllOf(Not(HasSubstr("restart")),
                                    HasSubstr(fmt::format("after step {};", *saved_step()))));
}

TEST_F(Supervised, GivesUpOnAJobThatMakesNoProgress) {
  // Every launch stops before its first step.
  Process launcher({program("limber"), "run", "--dir", directory, "--max-restarts", "100",
                    "--max-stalled-restarts", "2", "--", "sh", "-c",
                    "exec env --block-signal=TERM sh -c 'kill $$; exec \"$0\"' \"$0\"",
                    program("ledger_trainer")});
  EXPECT_EQ(launcher.wait(), 143);
  EXPECT_THAT(launcher.err(),
              AllOf(HasSubstr("stopped after step 0"), HasSubstr("no progress was saved")));
}

TEST_F(Supervised, ResizesWithoutARestart) {
  Process launcher = launch({});
  await_launch(launcher, 1);
  EXPECT_EQ(run_command({program("limber"), "resize", directory, "3"}).status, 0);
  EXPECT_THAT(await_launch(launcher, 2), testing::SizeIs(3));
  expect_finish(launcher);
}

TEST_F(Supervised, NeedsNoCleanUpAfterSigkillOfEverything) {
  Process killed = launch({});
  const std::vector<pid_t> ranks = await_launch(killed, 1);
  const std::string status = read_file(fmt::format("/proc/{}/status", ranks.at(0)));
  const pid_t supervisor = std::stoi(status.substr(status.find("PPid:") + std::strlen("PPid:")));
  // Frozen first, so that none of them can tidy up after another.
  for (const int signal : {SIGSTOP, SIGKILL}) {
    for (const pid_t pid : {ranks.at(0), ranks.at(1), supervisor, killed.pid()})
      ::kill(pid, signal);
  }
  killed.wait();
  Process launcher = launch({});
  await_launch(launcher, 1);
  expect_finish(launcher);
  EXPECT_THAT(launcher.err(), HasSubstr("resuming after step"));
}

}  // namespace
}  // namespace limber::test
