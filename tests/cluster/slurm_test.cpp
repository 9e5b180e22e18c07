// deploy/limber.sbatch under a real slurmctld.

#include <ctime>

#include "cluster/fixtures.hpp"

namespace limber::test {
namespace {

using testing::ElementsAre;
using testing::Pair;

class Slurm : public ClusterTest {
 protected:
  void SetUp() override {
    LIMBER_NEEDS(can_make_namespaces(), kNamespaces);
    for (const char* name : {"slurmctld", "slurmd", "sbatch", "munged"}) {
      LIMBER_NEEDS(is_installed(name), "Slurm: scripts/install-packages cluster-test");
    }
  }

  void start_cluster(const Arguments& configuration = {}) {
    sandbox_ = std::make_unique<Process>(
        Arguments{source_path("tests/cluster/slurm-sandbox"), scratch / "slurm"} + configuration);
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
    job = slurm(Arguments{"sbatch", "--parsable", "--output=output"} + options +
                Arguments{source_path("deploy/limber.sbatch")} + trainer);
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
  void release_when_pending() {
    if (!in_time([&] { return state() == "PENDING"; })) throw_stuck();
    const std::time_t left = std::time(nullptr);
    ASSERT_TRUE(eventually([&] { return std::time(nullptr) > left; }));
    run_command(inside_ + Arguments{"scontrol", "update", "job=" + job, "StartTime=now"});
  }

  void await_training(int launch, const std::string& allocation) {
    const std::string announcement = ", epoch ";
    if (launch > 1) release_when_pending();
    std::string latest;
    const bool training = eventually([&] {
      const std::string text = output();
      if (count_of(text, announcement) < launch) return false;
      latest = text.substr(text.rfind(announcement));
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

  [[nodiscard]] std::string output() const { return read_file(scratch / "output"); }

  std::string job;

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

  EXPECT_EQ(final_state(), "COMPLETED") << output();
  EXPECT_EQ(count_of(output(), "it is saved"), 2) << output();
  EXPECT_EQ(saved().samples, std::int64_t{1003} * count_of(output(), " audited"));
  EXPECT_THAT(profiled(), ElementsAre(Pair(1, 1), Pair(2, 2)));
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
  submit(slow_ledger());
  await_training(1, "2 nodes");
  slurm({"sh", "-c", "for flag in -Q -b -Q; do scancel $flag -s TERM $0; done; true", job});
  await_training(2, "2 nodes");
  EXPECT_THAT(slurm({"scontrol", "-o", "show", "job", job}), HasSubstr("Restarts=1 "));

  slurm({"scancel", job});
  EXPECT_EQ(final_state(), "CANCELLED") << output();
  EXPECT_EQ(count_of(output(), "it is saved"), 2) << output();
}

TEST_F(Slurm, ASignalToTheScriptAloneReachesTheRanks) {
  start_cluster();
  submit(ledger());
  await_training(1, "2 nodes");
  slurm({"scancel", "--batch", "--signal=USR1", job});
  EXPECT_EQ(final_state(), "PENDING") << output();
  EXPECT_EQ(count_of(output(), "it is saved"), 1) << output();
}

TEST_F(Slurm, TheExampleRunsOnSeveralRanksANode) {
  start_cluster();
  submit(example(2), {"--export=ALL,REPLICAS_PER_NODE=2", "--overcommit"});
  ASSERT_TRUE(in_time([&] { return state() != "PENDING"; }));
  EXPECT_EQ(final_state(), "COMPLETED") << output();
  expect_example_finished(output(), 2);
  EXPECT_THAT(profiled(), ElementsAre(Pair(2, 4)));
}

TEST_F(Slurm, AJobThatKeepsLosingARankFails) {
  start_cluster();
  submit({"sh", "-c", "echo attempt $SLURM_PROCID; exit 75"});
  ASSERT_TRUE(in_time([&] { return state() != "PENDING"; }));
  EXPECT_EQ(final_state(), "FAILED");
  EXPECT_EQ(count_of(output(), "attempt 0"), 3) << output();
}

}  // namespace
}  // namespace limber::test
