#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "frame.hpp"
#include "limber/base/internal/descriptor.hpp"
#include "limber/base/internal/time.hpp"

namespace limber {

using LinkId = std::uint64_t;

struct LinkEvent {
  enum class Kind {
    kOpened,  ///< An outgoing link is connected and authenticated.
    kFrame,
    kClosed,
    kWoken,
  };

  Kind kind = Kind::kWoken;
  LinkId link = 0;
  Frame frame;
  std::string reason;    ///< Why the link closed.
  bool by_peer = false;  ///< The other host closed or refused it, so the network is not at fault.
};

/// Authenticated TCP links that carry frames. Nothing happens except inside next(), and only one
/// thread at a time may use it, wake() apart. A caller that fails to authenticate yields no event.
class Transport {
 public:
  Transport();
  ~Transport();

  /// Accepts links on a numeric address, and returns the port. Port 0 picks one that is free on
  /// every address.
  std::uint16_t listen(const std::string& address, std::uint16_t port, const std::string& secret);
  void stop_listening();

  /// Yields kOpened or kClosed later.
  LinkId connect(const std::string& host, std::uint16_t port, const std::string& secret);

  void send(LinkId link, const Frame& frame);

  /// Sends what is queued and then closes the link, which yields no further event.
  void close(LinkId link);
  /// Closes the link at once.
  void drop(LinkId link);
  /// Hands over the socket of a link on which nothing is under way.
  Descriptor release(LinkId link);
  /// Closes every link, waiting until the peers have read everything or `deadline` comes.
  void shut_down(Clock::time_point deadline);

  [[nodiscard]] bool has(LinkId link) const;
  /// This end's address.
  [[nodiscard]] std::string local_address(LinkId link) const;
  /// Whether any byte has arrived since the last call.
  bool take_heard(LinkId link);

  /// The next event, or nothing at the deadline.
  std::optional<LinkEvent> next(Clock::time_point deadline);
  /// Makes next() return a kWoken event. Thread-safe.
  void wake();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace limber
