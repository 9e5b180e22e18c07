// What Kubernetes does to the image of deploy/Dockerfile, done with namespaces.

#include <csignal>
#include <fstream>
#include <nlohmann/json.hpp>

#include "cluster/fixtures.hpp"
#include "cluster/hosts.hpp"

namespace limber::test {
namespace {

class Container : public ClusterTest {
 protected:
  void SetUp() override { LIMBER_NEEDS(can_make_namespaces(), kNamespaces); }

  /// Goes before a program, to start it as PID 1 in the way that the image does.
  static Arguments entrypoint() {
    const std::string file = read_file(source_path("deploy/Dockerfile"));
    auto words = nlohmann::json::parse(file.substr(file.find('[', file.find("\nENTRYPOINT"))))
                     .get<Arguments>();
    words.pop_back();
    return Arguments{"unshare", "--pid", "--fork", "--kill-child"} + words;
  }

  static void signal_pid_1(const Process& container, int number) {
    for (const pid_t child : children_of(container.pid())) ::kill(child, number);
  }
};

TEST_F(Container, KeepsASigtermThatComesBeforeTheHandler) {
  const Arguments signalled_early{"bash", "-c", R"(kill -TERM 1 && exec "$@")", "bash"};
  const Outcome outcome =
      run_command(entrypoint() + signalled_early + example(2), {{"LIMBER_DIR", directory}});
  EXPECT_EQ(outcome.status, exit_code::kStopped) << outcome.err;
  EXPECT_THAT(outcome.err, HasSubstr("stopped after step 0"));
}

TEST_F(Container, AnIndexedJobOutlivesAnEvictionAndAKilledPod) {
  const Hosts hosts(2);
  const std::filesystem::path names = scratch / "hosts";
  const auto start_pod = [&](int index, int epochs) {
    const Arguments with_names{
        "unshare", "--mount", "sh", "-c", R"(mount --bind "$0" /etc/hosts && exec "$@")", names};
    return std::make_unique<Process>(hosts.on(index) + with_names + entrypoint() + example(epochs),
                                     Environment{{"JOB_COMPLETION_INDEX", std::to_string(index)},
                                                 {"LIMBER_REPLICAS", "2"},
                                                 {"LIMBER_DIR", directory},
                                                 {"LIMBER_COORDINATOR", "job-0.job:29400"},
                                                 {"LIMBER_TOKEN", "token"},
                                                 {"LIMBER_LOG_LEVEL", "debug"}});
  };

  // A pod's name resolves only once the pod exists.
  write_file(names, "");
  auto second = start_pod(1, kEndless);
  second->await_output("cannot reach rank 0 at job-0.job:29400");
  auto first = start_pod(0, kEndless);
  std::ofstream(names) << "10.0.0.1 job-0.job\n";  // in place, since the file is mounted
  first->await_output(": accuracy");
  signal_pid_1(*second, SIGTERM);
  EXPECT_EQ(first->wait(), exit_code::kStopped);
  EXPECT_EQ(second->wait(), exit_code::kStopped);

  first = start_pod(0, kEndless);
  second = start_pod(1, kEndless);
  first->await_output(": accuracy");
  signal_pid_1(*first, SIGKILL);
  EXPECT_EQ(second->wait(), exit_code::kRestart) << second->err();

  const int epochs = saved().epoch + 2;
  second = start_pod(1, epochs);
  first = start_pod(0, epochs);
  EXPECT_EQ(first->wait(), 0) << first->err();
  EXPECT_EQ(second->wait(), 0) << second->err();
  expect_example_finished(first->out(), epochs);
  EXPECT_EQ(saved().launches, 3);
}

}  // namespace
}  // namespace limber::test
