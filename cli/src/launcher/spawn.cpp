#include "spawn.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include <csignal>
#include <system_error>

#include "limber/base/internal/check.hpp"
#include "processes.hpp"

namespace limber::cli {
namespace {

std::vector<std::string> child_environment(const SpawnOptions& options) {
  std::vector<std::string> entries;
  for (char** entry = environ; *entry != nullptr; ++entry) {
    const std::string text = *entry;
    if (!options.environment.contains(text.substr(0, text.find('=')))) entries.push_back(text);
  }
  for (const auto& [name, value] : options.environment) {
    if (value) entries.push_back(fmt::format("{}={}", name, *value));
  }
  return entries;
}

std::vector<char*> pointers_to(const std::vector<std::string>& strings) {
  std::vector<char*> pointers;
  pointers.reserve(strings.size() + 1);
  for (const std::string& text : strings) pointers.push_back(const_cast<char*>(text.c_str()));
  pointers.push_back(nullptr);
  return pointers;
}

void restore_default_signals() {
  for (const int number : {SIGINT, SIGTERM, SIGUSR1, SIGPIPE}) std::signal(number, SIG_DFL);
  sigset_t none;
  sigemptyset(&none);
  ::sigprocmask(SIG_SETMASK, &none, nullptr);
}

}  // namespace

// Not posix_spawn, which cannot set the parent-death signal.
Child spawn(const SpawnOptions& options) {
  const std::vector<std::string> environment = child_environment(options);
  const std::vector<char*> argv = pointers_to(options.command);
  const std::vector<char*> envp = pointers_to(environment);
  const Descriptor no_input(::open("/dev/null", O_RDONLY | O_CLOEXEC));
  if (!no_input) throw_system_error("open /dev/null");
  Pipe out = make_pipe();
  Pipe err = make_pipe();
  Pipe failure = make_pipe();

  const pid_t parent = ::getpid();
  const pid_t pid = ::fork();
  if (pid < 0) throw_system_error("start " + options.command.front());
  if (pid == 0) {
    // The parent has threads, so nothing here may allocate.
    ::setpgid(0, 0);
    ::prctl(PR_SET_PDEATHSIG, SIGKILL);
    if (!options.inherit_input) ::dup2(no_input.get(), STDIN_FILENO);
    ::dup2(out.writer.get(), STDOUT_FILENO);
    ::dup2(err.writer.get(), STDERR_FILENO);
    restore_default_signals();
    if (::getppid() == parent) ::execvpe(argv.front(), argv.data(), envp.data());
    const int code = errno;
    std::ignore = ::write(failure.writer.get(), &code, sizeof code);
    std::_Exit(exit_code::kFailed);
  }

  failure.writer = {};
  if (int code = 0; ::read(failure.reader.get(), &code, sizeof code) > 0) {
    ::waitpid(pid, nullptr, 0);
    throw UsageError(fmt::format("cannot run \"{}\": {}", options.command.front(),
                                 std::generic_category().message(code)));
  }
  make_non_blocking(out.reader);
  make_non_blocking(err.reader);
  return {pid, std::move(out.reader), std::move(err.reader)};
}

}  // namespace limber::cli
