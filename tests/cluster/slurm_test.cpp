// deploy/limber.sbatch under a real slurmctld.

#include <ctime>
#include <limits>

#include "cluster/fixtures.hpp"
#include "support/control_group.hpp"

namespace limber::test {
namespace {

using testing::ElementsAre;
using testing::Pair;

// Part of the line with which each launch begins.
constexpr std::string_view kAnnouncement = ", on ";

class Slurm : public ClusterTest {
 protected:
  void SetUp() override {
    LIMBER_NEEDS(can_make_namespaces(), kNamespaces);
    for (const char* name : {"slurmctld", "slurmd", "sbatch", "munged"}) {
      LIMBER_NEEDS(is_installed(name), "Slurm: scripts/install-packages cluster-test");
    }
  }

  void start_cluster(const Arguments& configuration = {}, const Arguments& wrapper = {}) {
    sandbox_ = std::make_unique<Process>(
        wrapper + Arguments{source_path("tests/cluster/slurm-sandbox"), scratch / "slurm"} +
        configuration);
    sandbox_->await_output("ready");
    inside_ = {"nsenter",
               "--net",
               "--uts",
               "--pid",
               "--mount",
               "--target",
               std::to_string(children_of(sandbox_->pid()).at(0)),
               "env",
               "--chdir",
               scratch.path(),
               "SLURM_CONF=" + (scratch / "slurm/slurm.conf").string(),
               "LIMBER_DIR=" + directory.string()};
  }

  /// The command's first line.
  std::string slurm(const Arguments& command) {
    const std::string text = must_run(inside_ + command);
    return text.substr(0, text.find('\n'));
  }

  void submit(const Arguments& trainer, const Arguments& options = {}) {
    job =
        slurm(Arguments{"env"} + variables + Arguments{"sbatch", "--parsable", "--output=output"} +
              options + Arguments{source_path("deploy/limber.sbatch")} + trainer);
  }

  /// Its steps are slow, so that every signal finds the ranks still there.
  static Arguments slow_ledger() {
    return {program("ledger_trainer"), "samples=64", "epochs=1000", "step_us=300000"};
  }

  std::string occupy_a_node() {
    return slurm({"sbatch", "--parsable", "--partition=urgent", "--wrap=exec sleep 600"});
  }

  std::string state() { return slurm({"squeue", "-h", "--states=all", "-j", job, "-o", "%T"}); }

  // Spares a requeued job the wait that Slurm imposes. Nodes compare whole seconds, and refuse a
  // job that comes back in the second in which it left.
  void release_when_pending(int launch) {
    const auto requeued = [&] { return state() == "PENDING" || launches() >= launch; };
    if (!in_time(requeued)) throw_stuck();
    const std::time_t left = std::time(nullptr);
    ASSERT_TRUE(eventually([&] { return std::time(nullptr) > left; }));
    run_command(inside_ + Arguments{"scontrol", "update", "job=" + job, "StartTime=now"});
  }

  void await_training(int launch, const std::string& allocation) {
    if (launch > 1) release_when_pending(launch);
    std::string latest;
    const bool training = eventually([&] {
      if (launches() < launch) return false;
      const std::string text = output();
      latest = text.substr(text.rfind(kAnnouncement));
      return count_of(latest, " audited") >= 2;
    });
    if (!training) throw_stuck();
    EXPECT_THAT(latest, HasSubstr(allocation)) << output();
  }

  [[noreturn]] void throw_stuck() { throw Error("the job is " + state() + ":\n" + output()); }

  std::string final_state() {
    std::string last;
    EXPECT_TRUE(in_time([&] {
      last = state();
      return last != "RUNNING" && last != "COMPLETING";
    }));
    return last;
  }

  /// Of a job that may be requeued on its way there.
  std::string state_at_rest() {
    std::string last;
    EXPECT_TRUE(in_time([&] {
      last = state();
      if (last == "PENDING") release_when_pending(std::numeric_limits<int>::max());
      return last != "RUNNING" && last != "COMPLETING" && last != "PENDING";
    }));
    return last;
  }

  std::string run_to_the_end() {
    EXPECT_TRUE(in_time([&] { return state() != "PENDING"; }));
    return final_state();
  }

  [[nodiscard]] std::string output() const { return read_file(scratch / "output"); }
  [[nodiscard]] int launches() const { return count_of(output(), kAnnouncement); }

  Arguments variables;  ///< NAME=VALUE, in the shell that submits.
  std::string job;
  const ControlGroup memory = ControlGroup::with_memory(std::size_t{2} << 30);  // outlives Slurm

 private:
  std::unique_ptr<Process> sandbox_;
  Arguments inside_;
};

TEST_F(Slurm, APreemptedJobComesBackOnTwoOneAndTwoNodes) {
  start_cluster();
  submit(ledger());
  await_training(1, "on 2 replicas and 2 nodes");
  const std::string urgent = occupy_a_node();
  await_training(2, "on 1 replica and 1 node");

  slurm({"scancel", urgent});
  ASSERT_TRUE(in_time([&] { return slurm({"squeue", "-h", "-p", "urgent"}).empty(); }));
  slurm({"scancel", "--signal=TERM", job});
  await_training(3, "on 2 replicas and 2 nodes");
  let_finish();

  EXPECT_EQ(state_at_rest(), "COMPLETED") << output();
  EXPECT_EQ(count_of(output(), "it is saved"), 2) << output();
  EXPECT_EQ(saved().samples, std::int64_t{1003} * count_of(output(), " audited"));
  EXPECT_THAT(profiled(), ElementsAre(Pair(1, 1), Pair(2, 2)));
}

TEST_F(Slurm, AnElasticJobReplacesALostRankAndFinishesWithoutTheNext) {
  start_cluster();
  variables = {"MIN_REPLICAS=1", "ATTEMPTS=2"};
  submit(Arguments{"sh", "-c", R"(echo $$ >pid$SLURM_PROCID; exec "$@")", "sh"} + ledger());
  await_training(1, "on 2 replicas and 2 nodes");
  slurm({"sh", "-c", "kill -KILL $(cat pid0)"});
  ASSERT_TRUE(in_time([&] { return count_of(output(), "on 2 replicas") == 2; })) << output();
  const int alone = count_of(output(), "on 1 replica");
  slurm({"sh", "-c", "kill -KILL $(cat pid0)"});
  ASSERT_TRUE(in_time([&] { return count_of(output(), "on 1 replica") > alone; })) << output();
  let_finish();
  EXPECT_EQ(final_state(), "COMPLETED") << output();
  EXPECT_EQ(count_of(output(), "resuming after"), 0) << output();
}

TEST_F(Slurm, AnElasticJobStartsNoRankAgainOnceOneHasFailed) {
  start_cluster();
  variables = {"MIN_REPLICAS=1"};
  submit({"sh", "-c", R"(mkdir -p "$LIMBER_DIR"; echo started; exit $((SLURM_PROCID ? 1 : 75)))"});
  EXPECT_EQ(run_to_the_end(), "FAILED");
  EXPECT_LT(count_of(output(), "started"), 4) << output();
  EXPECT_THAT(slurm({"scontrol", "-o", "show", "job", job}), HasSubstr("ExitCode=1:"));
}

TEST_F(Slurm, AnElasticJobSavesAndRequeuesWhenItIsPreempted) {
  start_cluster();
  variables = {"MIN_REPLICAS=1"};
  submit(ledger());
  await_training(1, "on 2 replicas and 2 nodes");
  slurm({"scancel", "--signal=TERM", job});
  ASSERT_TRUE(in_time([&] { return state() == "PENDING"; })) << output();
  release_when_pending(launches() + 1);
  let_finish();
  EXPECT_EQ(run_to_the_end(), "COMPLETED") << output();
  EXPECT_THAT(output(), testing::ContainsRegex("resuming after step [1-9]"));
}

TEST_F(Slurm, LimberStopEndsAJobForGoodWhetherItIsElasticOrNot) {
  start_cluster();
  for (const char* least : {"MIN_REPLICAS=", "MIN_REPLICAS=1"}) {
    variables = {least};
    const int before = count_of(output(), " audited");
    submit(ledger());
    ASSERT_TRUE(eventually([&] { return count_of(output(), " audited") > before; })) << output();
    EXPECT_THAT(must_run({program("limber"), "stop", directory}), HasSubstr("has stopped"));
    EXPECT_EQ(final_state(), "FAILED") << output();
    EXPECT_THAT(slurm({"scontrol", "-o", "show", "job", job}),
                testing::AllOf(HasSubstr("ExitCode=3:"), HasSubstr("Restarts=0 ")));
  }
  EXPECT_EQ(count_of(output(), "it is saved"), 2) << output();
}

TEST_F(Slurm, LimberStopOutlastsARequeue) {
  start_cluster();
  submit(ledger());
  await_training(1, "2 nodes");
  occupy_a_node();
  await_training(2, "1 node");
  must_run({program("limber"), "stop", directory});
  if (final_state() != "PENDING") slurm({"scontrol", "requeue", job});  // as Slurm 24.11 does
  EXPECT_EQ(state_at_rest(), "FAILED") << output();
  EXPECT_THAT(output(), HasSubstr("submit a new one"));
  EXPECT_EQ(launches(), 2) << output();
}

TEST_F(Slurm, APreemptionWithoutGraceStillSaves) {
  start_cluster();
  submit(slow_ledger(), {"--partition=abrupt"});
  await_training(1, "2 nodes");
  occupy_a_node();
  await_training(2, "1 node");
  EXPECT_EQ(count_of(output(), "it is saved"), 1) << output();
  EXPECT_THAT(output(), HasSubstr("resuming after step"));
}

TEST_F(Slurm, RepeatedSignalsRequeueOnceAndACancelledJobStaysCancelled) {
  start_cluster({"RequeueExit=143"});
  // The tasks outlast the signals, since scancel keeps one for a pending job until it runs again.
  const Arguments held{"sh", "-c", R"(trap : TERM USR1; "$@"; code=$?
                                      until [ -e signalled ]; do sleep 0.05; done; exit $code)",
                       "sh"};
  submit(held + slow_ledger());
  await_training(1, "2 nodes");
  slurm({"sh", "-ec", "for flag in -Q -b -Q; do scancel $flag -s TERM $0; done; >signalled", job});
  await_training(2, "2 nodes");
  EXPECT_THAT(slurm({"scontrol", "-o", "show", "job", job}), HasSubstr("Restarts=1 "));

  slurm({"scancel", job});
  EXPECT_EQ(final_state(), "CANCELLED") << output();
  EXPECT_EQ(count_of(output(), "it is saved"), 2) << output();
}

// The signal is the one that the script asks for before its time limit.
TEST_F(Slurm, RequeuesOnASignalToTheScriptWhateverItsSubmitterHadSet) {
  start_cluster();
  variables = {"OMPI_COMM_WORLD_RANK=0", "OMPI_COMM_WORLD_SIZE=1", "SQUEUE_PARTITION=urgent",
               "SLURM_ARRAY_JOB_ID=77", "SLURM_ARRAY_TASK_ID=0"};
  submit(ledger());
  await_training(1, "2 nodes");
  slurm({"scancel", "--batch", "--signal=USR1", job});
  EXPECT_EQ(final_state(), "PENDING") << output();
  EXPECT_EQ(count_of(output(), "it is saved"), 1) << output();
}

TEST_F(Slurm, TheLastTaskOfAnArrayRequeuesItselfAloneThoughTheControllerIsBusy) {
  start_cluster();
  write_file(scratch / "busy.sh",
             R"(squeue() { [[ -e asked ]] || { : >asked; return 1; }; command squeue "$@"; })");
  variables = {"BASH_ENV=busy.sh"};
  submit({"sh", "-c", R"(echo task $SLURM_ARRAY_TASK_ID; [ $SLURM_ARRAY_TASK_ID = 1 ] || sleep 600
                         until grep -q "task 0" output; do sleep 0.05; done; exit 143)"},
         {"--array=0-1", "--nodes=1"});
  ASSERT_TRUE(in_time([&] { return count_of(output(), "task 1") >= 1; }));
  const auto restarted = [&](const std::string& task) {
    return count_of(slurm({"scontrol", "-o", "show", "job", job + task}), "Restarts=0 ") == 0;
  };
  ASSERT_TRUE(in_time([&] { return restarted("_1"); })) << output();
  EXPECT_FALSE(restarted("_0"));
}

TEST_F(Slurm, AFrozenRankIsKilledAndTheJobStartsAgain) {
  start_cluster();
  variables = {"GRACE_SECONDS=1", "LIMBER_TIMEOUT_HEARTBEAT=2"};
  submit(Arguments{"sh", "-c", R"(echo $$ >pid$SLURM_PROCID; exec "$@")", "sh"} + ledger());
  await_training(1, "2 nodes");
  slurm({"sh", "-c", "kill -STOP $(cat pid1)"});
  await_training(2, "2 nodes");
  EXPECT_THAT(output(), testing::ContainsRegex("starting again.*resuming after step [1-9]"));
}

TEST_F(Slurm, TheExampleRunsOnSeveralRanksANode) {
  start_cluster();
  // Without ALL, the job gets no LIMBER_DIR, and srun by default passes on only what is listed.
  submit(example(2), {"--export=REPLICAS_PER_NODE=2", "--overcommit"});
  directory = scratch / ("limber-" + job);
  EXPECT_EQ(run_to_the_end(), "COMPLETED") << output();
  expect_example_finished(output(), 2);
  EXPECT_THAT(profiled(), ElementsAre(Pair(2, 4)));
}

TEST_F(Slurm, AJobThatIsKilledForMemoryStartsAgainUnderALowerCap) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer's own memory would count";
#endif
  if (!memory.works() || !std::filesystem::exists("/sys/fs/cgroup/memory")) {
    GTEST_SKIP() << "needs memory control groups of version 1";
  }
  start_cluster({"TaskPlugin=task/cgroup", "SelectTypeParameters=CR_CPU_Memory"},
                {"sh", "-c", R"(echo 0 >"$0" && exec "$@")", memory.door()});
  for (const std::string nodes : {"1", "2"}) {
    std::filesystem::remove_all(directory);
    std::filesystem::remove(scratch / "output");
    // Either way a rank's first micro-batch needs 128 MiB or more.
    submit({program("ledger_trainer"), "samples=256", "epochs=1", "kib_per_sample=4096"},
           {"--mem=100M", "--nodes=" + nodes});
    EXPECT_EQ(run_to_the_end(), "COMPLETED") << output();
    EXPECT_THAT(output(), HasSubstr("Out Of Memory"));
    EXPECT_THAT(output(), HasSubstr("now accumulates micro-batches of at most 16"));
  }
}

TEST_F(Slurm, AnInterruptSavesToo) {
  start_cluster();
  submit(slow_ledger());
  await_training(1, "2 nodes");
  slurm({"scancel", "--signal=INT", job});
  EXPECT_EQ(final_state(), "PENDING") << output();
  EXPECT_EQ(count_of(output(), "it is saved"), 1) << output();
}

TEST_F(Slurm, AnErrorOfSrunsOwnIsNotTakenForALostRank) {
  start_cluster();
  variables = {"REPLICAS_PER_NODE=9"};
  submit({"true"});
  EXPECT_EQ(run_to_the_end(), "FAILED");
  EXPECT_THAT(output(),
              testing::AllOf(HasSubstr("srun: error"), testing::Not(HasSubstr("was lost"))));
}

TEST_F(Slurm, ATrainerThatFailsByItselfIsNotStartedAgain) {
  start_cluster();
  submit({"sh", "-c", "echo attempt; exit 1"}, {"--nodes=1"});
  EXPECT_EQ(run_to_the_end(), "FAILED");
  EXPECT_EQ(count_of(output(), "attempt"), 1) << output();
}

TEST_F(Slurm, AJobThatKeepsLosingARankFails) {
  start_cluster();
  submit({"sh", "-c", "echo attempt $SLURM_PROCID; exit 75"});
  EXPECT_EQ(run_to_the_end(), "FAILED");
  EXPECT_EQ(count_of(output(), "attempt 0"), 3) << output();

  variables = {"ATTEMPTS=many"};
  submit({"true"});
  EXPECT_EQ(run_to_the_end(), "FAILED");
  EXPECT_THAT(output(), HasSubstr("ATTEMPTS is \"many\", but must be a whole number"));
}

}  // namespace
}  // namespace limber::test
