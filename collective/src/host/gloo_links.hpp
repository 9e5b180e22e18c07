#pragma once

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "gloo_mesh.hpp"

namespace gloo::transport {
class Buffer;
}

namespace limber {

/// Carries messages between the members of a mesh, on the caller's thread.
///
/// Gloo's calls block and cannot be interrupted, so they are made only when they need not wait.
/// The waiting is done here, where it can watch for a lost peer.
class GlooLinks {
 public:
  struct Expected {
    int peer = 0;
    std::size_t bytes = 0;
  };

  /// The bytes that every rank's kernel has room for. Collective.
  static std::size_t longest_message(ControlPlane& plane);

  /// Collective, like GlooMesh. Every message lands at the start of `inbox`, and must fit there.
  /// That is no longer than the longest message.
  GlooLinks(ControlPlane& plane, std::vector<int> members, std::span<std::byte> inbox);
  GlooLinks(const GlooLinks&) = delete;
  GlooLinks& operator=(const GlooLinks&) = delete;
  ~GlooLinks();

  [[nodiscard]] int rank_of(int peer) const { return members_[peer]; }

  /// Waits until `incoming` can be received, and returns true, or else until there is room for a
  /// message to `outgoing`.
  bool await(OperationId operation, std::uint32_t buffer_id, std::optional<Expected> incoming,
             std::optional<int> outgoing);
  void send(int peer, std::span<std::byte> message);
  void receive(int peer);

 private:
  [[nodiscard]] bool has_arrived(Expected incoming) const;
  [[nodiscard]] bool has_room(int peer) const;
  bool sleep(WaitWatch watch, std::optional<Expected> incoming, std::optional<int> outgoing);
  [[nodiscard]] std::optional<int> unanswering_rank() const;

  ControlPlane& plane_;
  std::vector<int> members_;
  GlooMesh mesh_;
  std::vector<std::unique_ptr<gloo::transport::Buffer>> inboxes_;
  bool waits_are_short_ = true;
  std::shared_ptr<void> woken_ = plane_.wake_on_failure([this] { mesh_.shut(); });
};

}  // namespace limber
