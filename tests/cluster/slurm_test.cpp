// deploy/limber.sbatch under a real slurmctld.

#include <fmt/core.h>

#include "cluster/fixtures.hpp"

namespace limber::test {
namespace {

using testing::ElementsAre;
using testing::Pair;

class Slurm : public ClusterTest {
 protected:
  void SetUp() override {
    if (!can_make_namespaces()) GTEST_SKIP() << kNoNamespaces;
    for (const char* name : {"slurmctld", "slurmd", "sbatch", "munged"}) {
      if (!is_installed(name)) {
        GTEST_SKIP() << "needs " << name << ": scripts/install-packages cluster-test";
      }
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

  std::string occupy_a_node() {
    return slurm({"sbatch", "--parsable", "--partition=urgent", "--wrap=exec sleep 600"});
  }

  std::string state() { return slurm({"squeue", "-h", "--states=all", "-j", job, "-o", "%T"}); }

  // Spares a requeued job the wait that Slurm imposes.
  bool release_when_pending() {
    return state() == "PENDING" &&
           run_command(inside_ + Arguments{"scontrol", "update", "job=" + job, "StartTime=now"})
                   .status == 0;
  }

  void await_training(int launch, const std::string& allocation) {
    const auto latest = [&] { return output().substr(output().rfind(" step ") + 1); };
    const bool training = eventually([&] {
      if (count_of(output(), ", epoch ") < launch) {
        release_when_pending();
        return false;
      }
      return count_of(output().substr(output().rfind(", epoch ")), "\nepoch ") >= 2;
    });
    if (!training) throw Error("the job is " + state() + ", not training:\n" + output());
    EXPECT_THAT(latest(), HasSubstr(allocation)) << output();
  }

  std::string final_state() {
    std::string last;
    EXPECT_TRUE(eventually([&] {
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
  ASSERT_TRUE(eventually([&] { return slurm({"squeue", "-h", "-p", "urgent"}).empty(); }));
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
  submit(ledger(), {"--partition=abrupt"});
  await_training(1, "2 nodes");
  occupy_a_node();
  await_training(2, "1 node");
  EXPECT_EQ(count_of(output(), "it is saved"), 1) << output();
  EXPECT_THAT(output(), HasSubstr("resuming after step"));
}

TEST_F(Slurm, RepeatedSignalsRequeueOnceAndACancelledJobStaysCancelled) {
  start_cluster({"RequeueExit=143"});
  // Slow steps, so that every signal finds the ranks still there.
  submit({program("ledger_trainer"), "samples=64", "epochs=1000", "step_us=300000"});
  await_training(1, "2 nodes");
  slurm({"sh", "-c", "for flag in -Q -b -Q; do scancel $flag -s TERM $0; done; true", job});
  await_training(2, "2 nodes");
  EXPECT_THAT(slurm({"scontrol", "-o", "show", "job", job}), HasSubstr("Restarts=1 "));

  slurm({"scancel", job});
  EXPECT_EQ(final_state(), "CANCELLED") << output();
  EXPECT_EQ(count_of(output(), "it is saved"), 2) << output();
}

TEST_F(Slurm, TheExampleRunsOnSeveralRanksANode) {
  start_cluster();
  submit(example(2), {"--export=ALL,REPLICAS_PER_NODE=2", "--overcommit"});
  ASSERT_TRUE(eventually([&] { return state() != "PENDING"; }));
  EXPECT_EQ(final_state(), "COMPLETED") << output();
  expect_example_finished(output(), 2);
  EXPECT_THAT(profiled(), ElementsAre(Pair(2, 4)));
}

TEST_F(Slurm, AJobThatKeepsLosingARankFails) {
  start_cluster();
  submit({"sh", "-c", "echo attempt $SLURM_PROCID; exit 75"});
  ASSERT_TRUE(eventually([&] { return state() != "PENDING"; }));
  EXPECT_EQ(final_state(), "FAILED");
  EXPECT_EQ(count_of(output(), "attempt 0"), 3) << output();
}

}  // namespace
}  // namespace limber::test
