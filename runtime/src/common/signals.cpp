#include "common/signals.hpp"

#include <atomic>

namespace limber {
namespace {

std::atomic<bool> signalled = false;
static_assert(decltype(signalled)::is_always_lock_free);

extern "C" void note_signal(int /*number*/) {
  signalled.store(true, std::memory_order_relaxed);
}

}  // namespace

SignalScope::SignalScope() {
  sigset_t handled;
  sigemptyset(&handled);
  for (std::size_t i = 0; i < kSignals.size(); ++i) {
    struct sigaction action{};
    action.sa_handler = kSignals[i] == SIGPIPE ? SIG_IGN : note_signal;
    action.sa_flags = SA_RESTART | (kSignals[i] == SIGINT ? static_cast<int>(SA_RESETHAND) : 0);
    ::sigaction(kSignals[i], &action, &previous_[i]);
    sigaddset(&handled, kSignals[i]);
  }
  ::pthread_sigmask(SIG_UNBLOCK, &handled, nullptr);
}

SignalScope::~SignalScope() {
  if (stop_signalled())
    return;  // schedulers repeat the signal, which must not change the exit code
  for (std::size_t i = 0; i < kSignals.size(); ++i)
    ::sigaction(kSignals[i], &previous_[i], nullptr);
}

bool stop_signalled() {
  return signalled.load(std::memory_order_relaxed);
}

}  // namespace limber
