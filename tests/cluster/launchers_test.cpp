// The launchers' variables, and the example under the real torchrun and mpirun.

#include <csignal>

#include "cluster/fixtures.hpp"
#include "cluster/hosts.hpp"
#include "launch/launch_reader.hpp"

namespace limber::test {
namespace {

Variables merged(Variables first, const Variables& second) {
  first.insert(second.begin(), second.end());
  return first;
}

GroupOptions launch_of(const Variables& variables) {
  return read_launch(merged(variables, {{"LIMBER_DIR", "/job"}}));
}

Variables torchrun() {
  return {{"RANK", "5"},
          {"WORLD_SIZE", "15"},
          {"GROUP_WORLD_SIZE", "1"},
          {"TORCHELASTIC_RUN_ID", "7f"},
          {"TORCHELASTIC_RESTART_COUNT", "0"}};
}

Variables mpirun() {
  return {{"OMPI_COMM_WORLD_RANK", "4"}, {"OMPI_COMM_WORLD_SIZE", "14"}, {"PMIX_NAMESPACE", "9"}};
}

Variables srun() {
  return {{"SLURM_PROCID", "2"},
          {"SLURM_STEP_NUM_TASKS", "12"},
          {"SLURM_JOB_ID", "8"},
          {"SLURM_STEP_ID", "0"}};
}

Variables adaptdl() {
  return {{"ADAPTDL_REPLICA_RANK", "1"},
          {"ADAPTDL_NUM_REPLICAS", "11"},
          {"ADAPTDL_JOB_ID", "team/job"},
          {"ADAPTDL_NUM_RESTARTS", "0"}};
}

TEST(Launch, TheInnermostLauncherWins) {
  const std::vector<Variables> outermost_first{{{"RANK", "0"}, {"WORLD_SIZE", "10"}},
                                               adaptdl(),
                                               srun(),
                                               {{"PMI_RANK", "3"}, {"PMI_SIZE", "13"}},
                                               mpirun(),
                                               torchrun(),
                                               {{"LIMBER_RANK", "6"}, {"LIMBER_REPLICAS", "16"}}};
  Variables variables{{"JOB_COMPLETION_INDEX", "9"}};
  for (int depth = 0; depth < std::ssize(outermost_first); ++depth) {
    variables = merged(outermost_first[depth], variables);
    EXPECT_EQ(launch_of(variables).rank, depth);
    EXPECT_EQ(launch_of(variables).size, 10 + depth);
  }
  EXPECT_EQ(launch_of(variables).launch_id, "") << "ranks started by hand share no launcher";
}

TEST(Launch, ABatchScriptIsNotARank) {
  const Variables script{{"SLURM_PROCID", "0"}, {"SLURM_NTASKS", "4"}, {"SLURM_JOB_ID", "8"}};
  EXPECT_EQ(launch_of(script).size, 1);
  EXPECT_EQ(launch_of({{"RANK", "captain"}}).size, 1);
}

TEST(Launch, LimberReplicasServesLaunchersThatGiveNoSize) {
  for (const Variables& variables : {Variables{{"JOB_COMPLETION_INDEX", "2"}},
                                     Variables{{"PMI_ID", "2"}, {"PMI_PORT", "h:1"}}}) {
    const GroupOptions launch = launch_of(merged(variables, {{"LIMBER_REPLICAS", "3"}}));
    EXPECT_EQ(launch.rank, 2);
    EXPECT_EQ(launch.size, 3);
  }
}

TEST(Launch, ARelaunchHasAnotherId) {
  const std::vector<std::pair<Variables, std::string>> changes{
      {torchrun(), "TORCHELASTIC_RESTART_COUNT"},
      {torchrun(), "TORCHELASTIC_RUN_ID"},
      {mpirun(), "PMIX_NAMESPACE"},
      {srun(), "SLURM_JOB_ID"},
      {srun(), "SLURM_STEP_ID"},
      {srun(), "SLURM_RESTART_COUNT"},
      {srun(), "LIMBER_LAUNCH_ID"},
      {adaptdl(), "ADAPTDL_NUM_RESTARTS"}};
  for (const auto& [before, name] : changes) {
    EXPECT_NE(launch_of(before).launch_id, launch_of(merged({{name, "77"}}, before)).launch_id)
        << name;
  }
}

TEST(Launch, TorchrunsAgentsOnSeveralNodesShareNoId) {
  EXPECT_EQ(launch_of(merged({{"GROUP_WORLD_SIZE", "3"}}, merged(torchrun(), srun()))).launch_id,
            "");
  EXPECT_EQ(launch_of(merged({{"TORCHELASTIC_RUN_ID", "none"}}, torchrun())).launch_id, "");
}

TEST(Launch, ErrorsNameTheLaunchersVariable) {
  const std::vector<std::pair<Variables, std::string>> cases{
      {merged({{"RANK", "15"}}, torchrun()),
       "RANK is 15, but must be at least 0 and below WORLD_SIZE"},
      {merged({{"SLURM_PROCID", "x"}}, srun()), "SLURM_PROCID is \"x\""},
      {merged({{"WORLD_SIZE", "99999"}}, torchrun()), "WORLD_SIZE is 99999"},
      {merged({{"LIMBER_REPLICAS", "5"}}, mpirun()), "equal OMPI_COMM_WORLD_SIZE (14)"},
      {{{"JOB_COMPLETION_INDEX", "0"}}, "LIMBER_REPLICAS is unset"},
      {{{"LIMBER_REPLICAS", "2"}}, "LIMBER_RANK is unset"},
      {mpirun(), "LIMBER_DIR is unset"},
      {merged({{"ADAPTDL_MASTER_ADDR", "pod"}}, adaptdl()), "ADAPTDL_MASTER_PORT is 0"},
      {{{"LIMBER_COORDINATOR", "[]:1"}}, "must be host:port"},
      {{{"LIMBER_COORDINATOR", "host:65536"}}, "from 1 to 65535"},
      {{{"LIMBER_COORDINATOR", "host:1"}}, "LIMBER_TOKEN is unset"}};
  for (const auto& each : cases) {
    EXPECT_THAT([&] { read_launch(each.first); },
                testing::ThrowsMessage<UsageError>(HasSubstr(each.second)));
  }
}

class RealLauncher : public ClusterTest {
 protected:
  // Ranks leave the launcher's process group, so the limit ends those of a test that has failed.
  [[nodiscard]] Environment environment() const {
    return {{"LIMBER_DIR", directory}, {"LIMBER_LIMIT_SECONDS", "200"}, {"TMPDIR", scratch.path()}};
  }

  void expect_stop(Process& launcher, int status) {
    EXPECT_EQ(launcher.wait(), status) << launcher.err();
    EXPECT_THAT(launcher.err(),
                HasSubstr(fmt::format("stopped after step {}; it is saved", saved().step)));
  }

  void expect_stop_by_command(const Arguments& command, int status) {
    const int launches = saved().launches;
    Process launcher(command + example(kEndless), environment());
    launcher.await_output(": accuracy");
    must_run({program("limber"), "stop", directory});
    expect_stop(launcher, status);
    EXPECT_EQ(saved().launches, launches + 1);
  }

  void expect_resume(const Arguments& launcher, int replicas) {
    const JobRecord before = saved();
    const Outcome resumed = run_command(launcher + example(before.epoch + 2), environment());
    EXPECT_EQ(resumed.status, 0) << resumed.err;
    EXPECT_THAT(resumed.err,
                HasSubstr(fmt::format("resuming after step {}, epoch {}, on {} replicas",
                                      before.step, before.epoch, replicas)));
    expect_example_finished(resumed.out, before.epoch + 2);
    EXPECT_THAT(profiled(), testing::Contains(testing::Pair(1, replicas)));
  }
};

TEST_F(RealLauncher, MpirunTrainsStopsAndResumes) {
  LIMBER_NEEDS(is_installed("mpirun.openmpi"), "Debian's openmpi-bin");
  LIMBER_NEEDS(can_make_namespaces(), kNamespaces);
  // Open MPI 5 takes loopback only where there is no other interface.
  const Arguments alone{"unshare", "--net", "sh", "-c", R"(ip link set lo up && exec "$@")", "sh"};
  const auto on = [&](const std::string& replicas) {
    return alone +
           Arguments{"mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "-n", replicas};
  };
  Process first(on("2") + example(kEndless), environment());
  first.await_output("epoch 0: accuracy");
  first.signal(SIGUSR1);
  expect_stop(first, 143);  // mpirun passes the ranks' status on
  expect_resume(on("3"), 3);
  expect_stop_by_command(on("2"), 143);
}

TEST_F(RealLauncher, TorchrunTrainsRestartsStopsAndResumes) {
  const auto prefix = lookup(read_environment(), "LIMBER_TORCH_PREFIX");
  LIMBER_NEEDS(prefix.has_value(), "LIMBER_TORCH_PREFIX=$(scripts/torch-env)");
  const auto on = [&](const std::string& replicas) {
    return Arguments{*prefix + "/bin/torchrun",      "--standalone",
                     "--local-addr=127.0.0.1",       "--max-restarts=1",
                     "--nproc-per-node=" + replicas, "--no-python"};
  };
  Process first(on("2") + example(kEndless), environment());
  first.await_output("epoch 0: accuracy");
  const std::vector<pid_t> workers = children_of(first.pid());
  ASSERT_EQ(workers.size(), 2);
  ::kill(workers.front(), SIGKILL);
  first.await_output("resuming after step");
  first.await_output(fmt::format("epoch {}: accuracy", saved().epoch + 2));
  first.signal(SIGTERM);
  expect_stop(first, 1);  // torchrun takes its own signal for a failure
  EXPECT_EQ(saved().launches, 2);
  expect_resume(on("3"), 3);
  expect_stop_by_command(on("2"), 0);
}

TEST_F(RealLauncher, TorchrunAddsANodeWithoutSpendingAnyAgentsRestart) {
  const auto prefix = lookup(read_environment(), "LIMBER_TORCH_PREFIX");
  LIMBER_NEEDS(prefix.has_value(), "LIMBER_TORCH_PREFIX=$(scripts/torch-env)");
  LIMBER_NEEDS(can_make_namespaces(), kNamespaces);
  const Hosts hosts(3);
  const auto agent = [&](int host, double monitor_seconds) {
    return hosts.on(host) +
           Arguments{"env",
                     "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1",
                     *prefix + "/bin/torchrun",
                     "--nnodes=2:3",
                     "--max-restarts=0",
                     "--rdzv-backend=c10d",
                     "--rdzv-endpoint=10.0.0.1",
                     fmt::format("--rdzv-conf=is_host={},last_call_timeout=5", host == 0),
                     fmt::format("--local-addr=10.0.0.{}", host + 1),
                     fmt::format("--monitor-interval={}", monitor_seconds),
                     "--no-python"} +
           ledger();
  };
  Process first(agent(0, 0.1), environment());
  Process slow_to_notice(agent(1, 2), environment());
  first.await_output("epoch 0 audited");
  Process added(agent(2, 0.1), environment());
  EXPECT_TRUE(eventually([&] {
    return !slow_to_notice.running() || count_of(first.err(), "on 3 replicas and 3 nodes") > 0;
  }));
  let_finish();
  for (Process* each : {&slow_to_notice, &first, &added}) {
    EXPECT_EQ(each->wait(), 0) << each->err();
  }
  EXPECT_EQ(saved().launches, 2);
  EXPECT_EQ(saved().samples, std::int64_t{1003} * count_of(first.out(), " audited"));
}

}  // namespace
}  // namespace limber::test
