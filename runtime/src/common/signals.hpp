#pragma once

#include <cstdint>

namespace limber {

/// While it lives, SIGTERM, SIGUSR1 and SIGINT only ask for a stop, a second SIGINT ends the
/// process, and SIGPIPE does nothing. Child processes treat all four as if it did not exist.
class SignalScope {
 public:
  SignalScope();
  SignalScope(const SignalScope&) = delete;
  SignalScope& operator=(const SignalScope&) = delete;
  ~SignalScope();

 private:
  std::uint32_t answered_before_;
};

/// Whether a signal has come that no stop has answered, perhaps before this scope began.
bool stop_signalled();

/// As if a signal had come, so that one which is on its way will not change the exit code.
void expect_stop_signal();

/// The job has stopped, so the signals so far do not concern the process's next one.
void answer_stop_signals();

}  // namespace limber
