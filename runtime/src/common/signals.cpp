#include "common/signals.hpp"

#include <pthread.h>

#include <array>
#include <atomic>
#include <csignal>

namespace limber {
namespace {

constexpr std::array kSignals{SIGTERM, SIGUSR1, SIGINT, SIGPIPE};

std::atomic<std::uint32_t> received = 0;
std::atomic<std::uint32_t> answered = 0;
static_assert(decltype(received)::is_always_lock_free);

std::atomic<int> open_scopes = 0;
std::array<struct sigaction, kSignals.size()> programs_actions{};
thread_local sigset_t mask_before_fork;

// SIGPIPE is caught rather than ignored, since exec resets only what is caught.
extern "C" void note_signal(int number) {
  if (number != SIGPIPE) received.fetch_add(1, std::memory_order_relaxed);
}

sigset_t handled_signals() {
  sigset_t handled;
  sigemptyset(&handled);
  for (const int number : kSignals) sigaddset(&handled, number);
  return handled;
}

struct sigaction action_for(int number) {
  struct sigaction action{};
  ::sigaction(number, nullptr, &action);
  return action;
}

// A signal sent to a new child waits until the child has the program's actions back.
void before_fork() {
  const sigset_t handled = handled_signals();
  ::pthread_sigmask(SIG_BLOCK, &handled, &mask_before_fork);
}

void after_fork() {
  ::pthread_sigmask(SIG_SETMASK, &mask_before_fork, nullptr);
}

void after_fork_in_child() {
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    if (action_for(kSignals[i]).sa_handler == note_signal)
      ::sigaction(kSignals[i], &programs_actions[i], nullptr);
  }
  open_scopes = 0;
  answer_stop_signals();
  after_fork();
}

}  // namespace

SignalScope::SignalScope() : answered_before_(answered) {
  [[maybe_unused]] static const int registered =
      ::pthread_atfork(before_fork, after_fork, after_fork_in_child);
  ++open_scopes;
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    const struct sigaction before = action_for(kSignals[i]);
    if (before.sa_handler != note_signal) programs_actions[i] = before;
    if (kSignals[i] == SIGPIPE && before.sa_handler == SIG_IGN) continue;
    struct sigaction action{};
    action.sa_handler = note_signal;
    action.sa_flags = SA_RESTART | (kSignals[i] == SIGINT ? static_cast<int>(SA_RESETHAND) : 0);
    ::sigaction(kSignals[i], &action, nullptr);
  }
  const sigset_t handled = handled_signals();
  ::pthread_sigmask(SIG_UNBLOCK, &handled, nullptr);
}

SignalScope::~SignalScope() {
  // Schedulers repeat the signal, which must not change the exit code.
  if (--open_scopes > 0 || received != answered_before_) return;
  for (std::size_t i = 0; i < kSignals.size(); ++i)
    ::sigaction(kSignals[i], &programs_actions[i], nullptr);
}

bool stop_signalled() {
  return received.load(std::memory_order_relaxed) != answered.load(std::memory_order_relaxed);
}

void expect_stop_signal() {
  note_signal(SIGTERM);
}

void answer_stop_signals() {
  answered = received.load();
}

}  // namespace limber
