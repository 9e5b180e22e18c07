#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "socket_mesh.hpp"

namespace limber {

/// Carries messages between the members of a mesh, on the caller's thread.
///
/// A message is sent or received whole, and only when that need not wait. So no rank blocks on one
/// peer while another needs it, and all waiting is in await(), which watches for a lost peer.
class RailLinks {
 public:
  struct Expected {
    int peer = 0;
    std::size_t bytes = 0;
  };

  /// The bytes that every rank's kernel has room for. Collective.
  static std::size_t longest_message(ControlPlane& plane);

  /// Collective, like connect_mesh.
  RailLinks(ControlPlane& plane, std::vector<int> members);
  RailLinks(const RailLinks&) = delete;
  RailLinks& operator=(const RailLinks&) = delete;

  [[nodiscard]] int rank_of(int peer) const { return members_[peer]; }

  /// Waits until `incoming` can be received, and returns true, or else until there is room for a
  /// message to `outgoing`.
  bool await(OperationId operation, std::uint32_t buffer_id, std::optional<Expected> incoming,
             std::optional<int> outgoing);
  void send(int peer, std::span<const std::byte> message);
  /// The peers agree on its length beforehand.
  void receive(int peer, std::span<std::byte> message);

 private:
  [[nodiscard]] int socket(int peer) const { return sockets_[peer].get(); }
  std::size_t bytes_moved(int peer, ssize_t result);
  void shut() const;
  [[nodiscard]] bool has_arrived(Expected incoming) const;
  [[nodiscard]] bool has_room(int peer) const;
  bool sleep(WaitWatch watch, std::optional<Expected> incoming, std::optional<int> outgoing);
  [[nodiscard]] std::optional<int> unanswering_rank() const;

  ControlPlane& plane_;
  std::vector<int> members_;
  std::vector<Descriptor> sockets_;
  bool may_spin_;
  bool waits_are_short_ = true;
  std::shared_ptr<void> woken_ = plane_.wake_on_failure([this] { shut(); });
};

}  // namespace limber
