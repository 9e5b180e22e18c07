#include "support/process.hpp"

#include <fcntl.h>
#include <gtest/gtest.h>
#include <spawn.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "limber/base/internal/check.hpp"

namespace limber::test {
namespace {

Arguments child_environment(const Environment& additions) {
  Arguments entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!text.starts_with("LIMBER_") && !additions.contains(text.substr(0, text.find('=')))) {
      entries.push_back(text);
    }
  }
  for (const auto& [name, value] : additions) entries.push_back(fmt::format("{}={}", name, value));
  return entries;
}

std::vector<char*> pointers_to(const Arguments& strings) {
  std::vector<char*> pointers;
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

// Writes a fork's failures down as they happen, since it may be killed before it can exit.
class FailureWriter : public testing::EmptyTestEventListener {
 public:
  explicit FailureWriter(std::filesystem::path file) : file_(std::move(file)) {}

  void OnTestPartResult(const testing::TestPartResult& result) override {
    if (result.failed()) std::ofstream(file_, std::ios::app) << result;
  }

 private:
  std::filesystem::path file_;
};

}  // namespace

bool eventually(const std::function<bool()>& condition, Seconds timeout) {
  const auto deadline = deadline_after(timeout);
  while (!condition()) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

std::string program(std::string_view name) {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / name;
}

Process::Process(const Arguments& command, const Environment& environment) {
  posix_spawn_file_actions_t files;
  posix_spawn_file_actions_init(&files);
  posix_spawn_file_actions_addopen(&files, 0, "/dev/null", O_RDONLY, 0);
  posix_spawn_file_actions_addopen(&files, 1, (streams_ / "out").c_str(), O_WRONLY | O_CREAT, 0600);
  posix_spawn_file_actions_addopen(&files, 2, (streams_ / "err").c_str(), O_WRONLY | O_CREAT, 0600);
  sigset_t all_signals;
  sigfillset(&all_signals);
  posix_spawnattr_t attributes;
  posix_spawnattr_init(&attributes);
  posix_spawnattr_setsigdefault(&attributes, &all_signals);
  posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETPGROUP | POSIX_SPAWN_SETSIGDEF);

  const Arguments entries = child_environment(environment);
  const int error = posix_spawnp(&pid_, command.front().c_str(), &files, &attributes,
                                 pointers_to(command).data(), pointers_to(entries).data());
  posix_spawnattr_destroy(&attributes);
  posix_spawn_file_actions_destroy(&files);
  if (error != 0) throw_system_error("start " + command.front(), error);
}

Process::Process(const std::function<int()>& main, const Environment& environment) {
  std::fflush(nullptr);
  pid_ = ::fork();
  if (pid_ < 0) throw_system_error("fork");
  ::setpgid(pid_, pid_);
  if (pid_ > 0) return;

  const Arguments entries = child_environment(environment);
  std::vector<char*> variables = pointers_to(entries);
  environ = variables.data();
  ::dup2(::open((streams_ / "out").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600), STDOUT_FILENO);
  ::dup2(::open((streams_ / "err").c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0600), STDERR_FILENO);
  testing::UnitTest::GetInstance()->listeners().Append(new FailureWriter(streams_ / "failures"));
  const testing::TestResult& result =
      *testing::UnitTest::GetInstance()->current_test_info()->result();
  const int earlier_failures = result.total_part_count();
  int status = kExpectationFailed;
  try {
    status = main();
  } catch (const std::exception& error) {
    std::fprintf(stderr, "uncaught: %s\n", error.what());
  }
  std::fflush(nullptr);
  ::_exit(result.total_part_count() > earlier_failures ? kExpectationFailed : status);
}

Process::~Process() {
  if (!status_) {
    ::kill(-pid_, SIGKILL);
    ::waitpid(pid_, nullptr, 0);
  }
  const std::string failures = read_file(streams_ / "failures");
  if (!failures.empty()) ADD_FAILURE() << "in fork " << pid_ << ":\n" << failures;
}

void Process::signal(int number) const {
  if (!status_) ::kill(pid_, number);
}

bool Process::running() {
  int status = 0;
  if (!status_ && ::waitpid(pid_, &status, WNOHANG) == pid_) {
    status_ = WIFEXITED(status) ? WEXITSTATUS(status) : -WTERMSIG(status);
  }
  return !status_;
}

int Process::wait(Seconds timeout) {
  if (!eventually([this] { return !running(); }, timeout)) {
    throw Error(fmt::format("process {} did not end; it printed:\n{}", pid_, err()));
  }
  return *status_;
}

void Process::await_output(std::string_view text) {
  const auto printed = [&] { return (out() + err()).find(text) != std::string::npos; };
  if (!eventually([&] { return printed() || !running(); }) || !printed()) {
    throw Error(fmt::format("process {} never printed \"{}\", but:\n{}", pid_, text, err()));
  }
}

Outcome run_command(const Arguments& command, const Environment& environment) {
  Process process(command, environment);
  const int status = process.wait();
  return {status, process.out(), process.err()};
}

}  // namespace limber::test
