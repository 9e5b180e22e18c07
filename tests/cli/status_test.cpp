#include <fstream>

#include "cli/control_fixture.hpp"
#include "limber/checkpoint/internal/survey.hpp"
#include "support/tools.hpp"

namespace limber::test {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;
using testing::ContainsRegex;
using testing::StartsWith;

class Status : public Control {
 protected:
  /// Makes the directory of a holder on another host, whose lock cannot be seen from here and
  /// whose clock is off by `skew`.
  void beat_elsewhere(std::chrono::hours skew) {
    const fs::path draft = scratch / "pulse";
    fs::create_directories(directory / "lease/1");
    write_file(draft, fmt::format("{:<20}\nprocess 7 on another.invalid\n", ++beats_));
    fs::last_write_time(draft, fs::file_time_type::clock::now() + skew);
    fs::rename(draft, directory / "lease/1/pulse");
  }

 private:
  int beats_ = 0;
};

TEST_F(Status, FollowsAJobFromBeforeItsFirstSaveToItsEnd) {
  {
    Cluster job(2, directory, ledger());
    ASSERT_TRUE(trains_on(2));
    const auto running = status();
    EXPECT_EQ(running["last_save"], nullptr);
    EXPECT_EQ(running["exit_code"], nullptr);
    // A step has at most 64 samples and takes a millisecond or more, and there are 16 million.
    EXPECT_THAT(running["samples_per_second"].get<double>(),
                AllOf(testing::Gt(0), testing::Le(64e3)));
    EXPECT_GT(running["seconds_left"], 15e3);
    EXPECT_THAT(run_command(limber("status")).out,
                ContainsRegex("^state +running\nstep +[0-9]+\nreplicas +2 on 1 node\nrate .* "
                              "samples/s\ntime left .*\nlast save +none yet\n$"));
    job[1].signal(SIGTERM);
    ASSERT_TRUE(job.all_exit_with(143));
  }
  const auto stopped = status();
  EXPECT_EQ(stopped["state"], "stopped");
  EXPECT_EQ(stopped["step"], *newest_checkpoint_step(directory));
  EXPECT_EQ(stopped["last_save"]["step"], stopped["step"]);
  EXPECT_LT(stopped["last_save"]["seconds_ago"], kPatience.count());

  let_finish();
  ASSERT_TRUE(Cluster(3, directory, ledger()).all_exit_with(0));
  EXPECT_EQ(state(), "finished");
  EXPECT_EQ(status()["replicas"], 3);
  EXPECT_EQ(status()["step"], *newest_checkpoint_step(directory));

  ASSERT_TRUE(Cluster(1, directory, ledger({"misspelt=1"})).all_exit_with(2));
  EXPECT_EQ(state(), "failed: exit code 2");
  EXPECT_EQ(status()["step"], *newest_checkpoint_step(directory));
}

TEST_F(Status, KnowsAKilledJobAtOnceAndHowFarItCame) {
  Cluster job(1, directory, ledger());
  ASSERT_TRUE(trains_on(1));
  job[0].signal(SIGKILL);
  job[0].wait();
  EXPECT_EQ(state(), "failed: killed");
  EXPECT_GT(status()["step"], 10);
}

TEST_F(Status, TellsALongStepFromAFrozenJob) {
  Cluster job(1, directory, {program("ledger_trainer"), "step_us=1000000000"},
              {{"LIMBER_TIMEOUT_HEARTBEAT", "1"}});
  job[0].await_output("starting at step 0");
  ASSERT_TRUE(eventually([&] { return state() == "running"; }));
  job[0].signal(SIGSTOP);
  EXPECT_TRUE(comes_to("failed: no sign of life"));
  job[0].signal(SIGCONT);
  EXPECT_TRUE(eventually([&] { return state() == "running"; })) << "it is still in its first step";
}

TEST_F(Status, CountsAJobAsRunningWhileOtherRanksOrItsLauncherRemain) {
  {
    Cluster job(2, directory, ledger(), {{"LIMBER_TIMEOUT_HEARTBEAT", "600"}});
    ASSERT_TRUE(trains_on(2));
    job[1].signal(SIGSTOP);
    job[0].signal(SIGKILL);
    job[0].wait();
    EXPECT_THAT(state(), StartsWith("running: rank 0 has gone"));
    job[1].signal(SIGCONT);
    EXPECT_EQ(job[1].wait(), 75);
    EXPECT_EQ(state(), "failed: killed");
    EXPECT_EQ(status()["step"], status()["last_save"]["step"]);
  }
  Process launcher(supervised(
      {}, {"sh", "-c", R"(until [ -e "$0" ]; do sleep 0.01; done; exit 9)", scratch / "finish"}));
  EXPECT_TRUE(comes_to("running: `limber run`"));
  let_finish();
  EXPECT_EQ(launcher.wait(), 9);
  EXPECT_EQ(state(), "failed: exit code 9");
  ASSERT_TRUE(Cluster(1, directory, ledger()).all_exit_with(0));
  EXPECT_EQ(state(), "finished");
}

TEST_F(Status, GoesByThePulseOfAnotherHostWhateverItsClockSays) {
  for (const auto skew : {-5h, 0h, 5h}) {
    beat_elsewhere(skew);
    Process asked(limber("status"));
    EXPECT_TRUE(eventually([&] {
      beat_elsewhere(skew);
      return !asked.running();
    }));
    EXPECT_THAT(asked.out(), ContainsRegex("state +running")) << skew.count();
    EXPECT_EQ(state(), "failed: killed") << skew.count();
  }
  beat_elsewhere(0h);
  Process stop(limber("stop"));
  EXPECT_TRUE(eventually([&] {
    beat_elsewhere(0h);
    return !stop.running();
  }));
  EXPECT_EQ(stop.wait(), 1);
  EXPECT_THAT(stop.err(), HasSubstr("too old for `limber stop`; send it SIGTERM"));
}

TEST_F(Status, ReadsTheFirstReleasesDirectoryWithoutOpeningACheckpoint) {
  fs::copy(source_path("tests/faults/format1"), directory, fs::copy_options::recursive);
  fs::resize_file(directory / "checkpoints/gen-000001-step-0000000019-000/states.bin", 1);
  EXPECT_EQ(state(), "stopped: only its checkpoints are here");
  EXPECT_EQ(status()["step"], 19);

  fs::create_directories(directory / "lease/1");
  fs::create_directory(directory / "metrics");
  write_file(directory / "lease/1/pulse", "released            \nprocess 7 on another.invalid\n");
  std::ofstream history(directory / "metrics/launch-000001.jsonl");
  history << R"({"nodes":2,"replicas":4,"step":0,"time":1})" << '\n';
  const std::string point = R"({"scalars":{},"seconds":{},"time":2,"step":)";
  for (int i = 0; i < 10'000; ++i) history << point << R"(9,"values":{"throughput":25}})" << '\n';
  history << point << R"(19,"values":{},"exit_code":0})" << '\n' << std::flush;
  EXPECT_THAT(run_command(limber("status")).out,
              ContainsRegex("finished\nstep +19\nreplicas +4 on 2 nodes\nrate +25 samples/s\n"));
}

TEST_F(Status, WorksWhereTheDirectoryIsReadOnly) {
  const auto read_only = [&](const Arguments& command) {
    Arguments wrapped{"unshare", "--map-root-user",
                      "--mount", "sh",
                      "-c",      R"(mount --bind -o ro "$0" "$0" && exec "$@")",
                      directory};
    wrapped.insert(wrapped.end(), command.begin(), command.end());
    return run_command(wrapped);
  };
  fs::create_directory(directory);
  LIMBER_NEEDS(read_only({"true"}).status == 0, "user namespaces");
  Cluster job(2, directory, ledger());
  ASSERT_TRUE(trains_on(2));
  EXPECT_THAT(read_only(limber("status")).out, ContainsRegex("state +running\n"));
  const Outcome refused = read_only(limber("stop"));
  EXPECT_EQ(refused.status, 1);
  EXPECT_THAT(refused.err, HasSubstr("Read-only file system"));
  for (const int rank : {0, 1}) job[rank].signal(SIGKILL);
  for (const int rank : {0, 1}) job[rank].wait();
  EXPECT_THAT(read_only(limber("status")).out, ContainsRegex("state +failed"));
}

TEST_F(Status, AndStopSayWhenThereIsNoJob) {
  for (const char* command : {"status", "stop"}) EXPECT_EQ(run_command(limber(command)).status, 2);
  fs::create_directory(directory);
  for (const char* command : {"status", "stop"}) {
    const Outcome outcome = run_command(limber(command));
    EXPECT_EQ(outcome.status, 1);
    EXPECT_THAT(outcome.err, HasSubstr("no job has run in"));
  }
  EXPECT_TRUE(fs::is_empty(directory));
  EXPECT_EQ(run_command(limber("stop", {"--timeout", "0"})).status, 2);
}

}  // namespace
}  // namespace limber::test
