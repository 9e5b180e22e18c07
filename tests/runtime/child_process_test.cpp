// What a trainer's own child processes inherit, and what one limber::run leaves to the next.

#include <fcntl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "limber/base/internal/file_lock.hpp"
#include "runtime/fixture.hpp"

namespace limber::test {
namespace {

namespace fs = std::filesystem;

pid_t fork_to(const std::function<int()>& main) {
  const pid_t child = ::fork();
  if (child == 0) ::_exit(main());
  return child;
}

int wait_for(pid_t child) {
  int status = 0;
  ::waitpid(child, &status, 0);
  return WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
}

int count_sockets_and_locks() {
  int count = 0;
  for (const auto& entry : fs::directory_iterator("/proc/self/fd")) {
    const std::string details = read_file("/proc/self/fdinfo" / entry.path().filename());
    if (entry.is_socket() || details.find("FLOCK") != std::string::npos) ++count;
  }
  return count;
}

extern "C" void exit_with_7(int /*number*/) {
  ::_exit(7);
}

class ChildProcesses : public JobTest {
 protected:
  void expect_in_a_process(const std::function<void()>& body) {
    Cluster cluster(1, directory(), [&](int) {
      body();
      return 0;
    });
    EXPECT_TRUE(cluster.all_exit_with(0));
  }
};

TEST_F(ChildProcesses, AForkTreatsSignalsAsTheProgramDidBeforeTheRun) {
#if defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "ThreadSanitizer runs no signal handler in the fork of a process with threads";
#endif
  expect_in_a_process([] {
    for (const int number : {SIGTERM, SIGINT, SIGPIPE}) std::signal(number, SIG_DFL);
    std::signal(SIGUSR1, exit_with_7);
    const auto raised_in_a_fork = [](int number) {
      return wait_for(fork_to([number] { return std::raise(number); }));
    };
    const Trainer trainer = [&](Job&) {
      for (const int number : {SIGTERM, SIGINT, SIGPIPE})
        EXPECT_EQ(raised_in_a_fork(number), -number);
      EXPECT_EQ(raised_in_a_fork(SIGUSR1), 7);
      std::raise(SIGPIPE);
    };
    EXPECT_EQ(run(trainer), 0);
  });
}

TEST_F(ChildProcesses, ASpawnedProgramDiesOfSigpipe) {
  expect_in_a_process([] {
    std::signal(SIGPIPE, SIG_DFL);
    const Trainer trainer = [](Job&) {
      // NOLINTNEXTLINE(concurrency-mt-unsafe): it spawns without the handlers of a fork
      EXPECT_NE(std::system("kill -PIPE $$"), 0);
    };
    EXPECT_EQ(run(trainer), 0);
  });
}

TEST_F(ChildProcesses, AForkHoldsNoneOfLimbersSocketsOrLocks) {
  const int inherited = count_sockets_and_locks();
  const Trainer trainer = [&](Job& job) {
    EXPECT_GT(count_sockets_and_locks(), inherited);
    EXPECT_EQ(wait_for(fork_to(count_sockets_and_locks)), inherited);
    train_ledger(job, {});
  };
  for (const char* shared_memory : {"true", "false"}) {
    start_another_job();
    EXPECT_TRUE(launch(3, 0, trainer, {{"LIMBER_NETWORK_SHARED_MEMORY", shared_memory}}));
  }
}

TEST_F(ChildProcesses, AForkKeepsAFileThatTookALocksNumber) {
  EXPECT_TRUE(FileLock::try_lock(scratch / "lock", FileLock::Mode::kExclusive));
  const Descriptor own(::open((scratch / "lock").c_str(), O_WRONLY | O_CLOEXEC));
  EXPECT_EQ(wait_for(fork_to([&] { return static_cast<int>(::write(own.get(), "x", 1)); })), 1);
  EXPECT_EQ(read_file(scratch / "lock"), "x");
}

TEST_F(ChildProcesses, AWorkerThatOutlivesItsRankDelaysNeitherTheRescueNorTheRelaunch) {
  const Environment patient = {{"LIMBER_TIMEOUT_HEARTBEAT", "1000"}};
  const auto die_leaving_a_worker = [this](const Moment& moment) {
    if (moment.job.rank() != 0 || moment.job.steps() != 3) return;
    fork_to([this] { return eventually([this] { return !fs::exists(directory()); }) ? 0 : 1; });
    std::raise(SIGKILL);
  };
  const Trainer doomed = [&](Job& job) { train_ledger(job, {.at = die_leaving_a_worker}); };
  Cluster first(2, directory(), [&](int) { return run(doomed); }, patient);
  ASSERT_EQ(first[1].wait(kPatience / 2), 75);
  Cluster second(
      2, directory(), [](int) { return run([](Job& job) { train_ledger(job, {}); }); }, patient);
  EXPECT_EQ(second[0].wait(kPatience / 2), 0);
}

class JobsInTurn : public ChildProcesses {
 protected:
  static void train(Job& job) { train_ledger(job, {}); }
  static void train_signalled(Job& job) {
    std::raise(SIGTERM);
    train(job);
  }
};

TEST_F(JobsInTurn, ASignalStopsOneRunAndThenTheProgramHasItsHandlersBack) {
  expect_in_a_process([] {
    std::signal(SIGTERM, exit_with_7);
    EXPECT_EQ(run(train_signalled), 143);
    EXPECT_EQ(run(train), 0);
    EXPECT_EQ(std::signal(SIGTERM, SIG_DFL), &exit_with_7);
  });
}

TEST_F(JobsInTurn, ASignalThatNoStopHasAnsweredStopsTheNextRun) {
  expect_in_a_process([] {
    EXPECT_EQ(run([](Job&) { std::raise(SIGTERM); }), 0);
    EXPECT_EQ(run(train), 143);
    std::raise(SIGTERM);
    EXPECT_EQ(run(train), 143);
    EXPECT_EQ(run(train), 0);
  });
}

}  // namespace
}  // namespace limber::test
