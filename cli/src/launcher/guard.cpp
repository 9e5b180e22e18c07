#include "guard.hpp"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/signalfd.h>
#include <sys/wait.h>

#include <csignal>

#include "limber/base/internal/check.hpp"
#include "processes.hpp"

namespace limber::cli {
namespace {

sigset_t handled_signals() {
  sigset_t signals;
  sigemptyset(&signals);
  for (const int number : {SIGINT, SIGTERM, SIGUSR1, SIGTSTP, SIGCHLD}) sigaddset(&signals, number);
  struct sigaction hang_up{};
  ::sigaction(SIGHUP, nullptr, &hang_up);
  if (hang_up.sa_handler != SIG_IGN) sigaddset(&signals, SIGHUP);  // It is ignored under nohup.
  return signals;
}

[[noreturn]] void run_child(const std::function<int(SignalInbox&)>& body, Descriptor relay) {
  int code = exit_code::kFailed;
  try {
    ::setsid();
    ::prctl(PR_SET_NAME, "rank-supervisor");  // so that `pkill -9 limber` leaves it to clean up
    adopt_orphans();
    SignalInbox inbox(std::move(relay));
    code = body(inbox);
  } catch (const Abandoned&) {
    kill_descendants();
  } catch (const std::exception& error) {
    kill_descendants();
    std::fprintf(stderr, "limber: %s\n", error.what());
  }
  std::_Exit(code);  // A thread may be stuck writing to a reader that has stopped reading.
}

}  // namespace

SignalInbox::SignalInbox(Descriptor relay) : relay_(std::move(relay)) {
  const sigset_t signals = handled_signals();
  direct_ = Descriptor(::signalfd(-1, &signals, SFD_NONBLOCK | SFD_CLOEXEC));
  if (!direct_) throw_system_error("watch for signals");
  make_non_blocking(relay_);
}

void SignalInbox::watch(std::vector<pollfd>& descriptors) const {
  descriptors.push_back({.fd = relay_.get(), .events = POLLIN});
  descriptors.push_back({.fd = direct_.get(), .events = POLLIN});
}

std::vector<int> SignalInbox::take() {
  std::vector<int> signals;
  for (unsigned char number = 0;;) {
    const ssize_t count = ::read(relay_.get(), &number, 1);
    if (count == 0) throw Abandoned();
    if (count < 0) break;
    signals.push_back(number == SIGHUP ? SIGTERM : number);
  }
  // A scheduler may signal both processes, which must not add up to a second SIGINT.
  for (signalfd_siginfo info{}; ::read(direct_.get(), &info, sizeof info) > 0;) {
    const int number = static_cast<int>(info.ssi_signo);
    if (number == SIGTERM || number == SIGUSR1) signals.push_back(number);
  }
  return signals;
}

int run_guarded(const std::function<int(SignalInbox&)>& body) {
  const sigset_t signals = handled_signals();
  ::sigprocmask(SIG_BLOCK, &signals, nullptr);
  std::signal(SIGPIPE, SIG_IGN);
  std::signal(SIGCHLD, SIG_DFL);
  adopt_orphans();
  const std::set<pid_t> inherited = list_children();  // such as the tee of `> >(tee log)`

  Pipe relay = make_pipe();
  const pid_t child = ::fork();
  if (child < 0) throw_system_error("start the supervisor");
  if (child == 0) {
    relay.writer = {};
    run_child(body, std::move(relay.reader));
  }
  relay.reader = {};
  make_non_blocking(relay.writer);

  int status = 0;
  for (pid_t ended = 0; ended != child;) {
    ended = ::waitpid(-1, &status, WNOHANG);
    if (ended > 0) continue;
    const int number = ::sigwaitinfo(&signals, nullptr);
    const auto byte = static_cast<unsigned char>(number);
    if (number > 0 && number != SIGCHLD) std::ignore = ::write(relay.writer.get(), &byte, 1);
  }
  if (WIFEXITED(status)) return WEXITSTATUS(status);
  kill_descendants(inherited);
  throw Error(fmt::format("the supervisor was killed by signal {}", WTERMSIG(status)));
}

}  // namespace limber::cli
