#pragma once

#include <array>
#include <csignal>

namespace limber {

/// While it lives, SIGTERM, SIGUSR1 and SIGINT only set a flag, a second SIGINT ends the process,
/// and SIGPIPE is ignored.
class SignalScope {
 public:
  SignalScope();
  SignalScope(const SignalScope&) = delete;
  SignalScope& operator=(const SignalScope&) = delete;
  ~SignalScope();

 private:
  static constexpr std::array kSignals{SIGTERM, SIGUSR1, SIGINT, SIGPIPE};
  std::array<struct sigaction, kSignals.size()> previous_{};
};

bool stop_signalled();

}  // namespace limber
