#pragma once

#include <poll.h>

#include <exception>
#include <functional>
#include <vector>

#include "limber/base/internal/descriptor.hpp"

namespace limber::cli {

/// The process that the user started has been killed.
class Abandoned : public std::exception {};

/// The signals that the user sent, each delivered once.
class SignalInbox {
 public:
  explicit SignalInbox(Descriptor relay);

  /// Adds descriptors that turn readable when there is a signal, or when a child has ended.
  void watch(std::vector<pollfd>& descriptors) const;

  /// SIGINT, SIGTERM, SIGUSR1 or SIGTSTP; a hang-up counts as SIGTERM. Throws Abandoned.
  std::vector<int> take();

 private:
  Descriptor relay_;
  Descriptor direct_;
};

/// Runs `body` in a child with a session of its own, relays signals to it, and returns its result.
///
/// The terminal thus signals only this process, and whichever of the two is killed, the other is
/// left to kill every descendant. Call it before starting any thread.
int run_guarded(const std::function<int(SignalInbox&)>& body);

}  // namespace limber::cli
