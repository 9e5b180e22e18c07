#pragma once

#include <memory>
#include <vector>

#include "support/process.hpp"

namespace limber::test {

/// Hosts that are network namespaces, which end with the object. Host h has 10.0.0.(h+1) on eth0
/// and 10.1.0.(h+1) on eth1, each plugged into a switch of its own.
class Hosts {
 public:
  explicit Hosts(int count);

  /// Goes before a command that is to run on the host.
  [[nodiscard]] Arguments on(int host) const;
  /// Moves the calling process there.
  void enter(int host) const;

  /// From now on the host's packets vanish, with no error at either end.
  void unplug(int host) const;
  void plug_in(int host) const;
  /// Like unplug(), but only those from one host to another.
  void drop_packets(int from, int to) const;

 private:
  Process switches_;
  std::vector<std::unique_ptr<Process>> hosts_;
};

}  // namespace limber::test
