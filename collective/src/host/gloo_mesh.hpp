#pragma once

#include <memory>
#include <string>
#include <vector>

#include "limber/base/internal/descriptor.hpp"
#include "limber/collective/internal/control_plane.hpp"

namespace gloo::transport {
class Pair;
}

namespace limber {

/// A Gloo pair to each other member, with addresses that travel over the control plane.
class GlooMesh {
 public:
  static constexpr const char* kSetUpTag = "the set-up of Gloo";

  /// Collective over the whole group. A rank that is in no mesh passes no members.
  GlooMesh(ControlPlane& plane, const std::vector<int>& members);

  /// Peers are numbered by their place among the members. The pair works on the caller's thread.
  [[nodiscard]] gloo::transport::Pair& pair(int peer) const;
  /// For watching and shutting only: a duplicate, since Gloo may close its own at any time.
  [[nodiscard]] int socket(int peer) const { return sockets_[peer].get(); }
  /// Ends any call that blocks on a pair. For any thread.
  void shut() const;

  /// Fails the group after an error of Gloo's, and throws that failure.
  [[noreturn]] void fail(const std::exception& error) const;

 private:
  struct Pairs;

  void connect(OperationId operation, const std::vector<std::string>& addresses);
  void find_sockets(const std::vector<int>& members, const std::vector<std::string>& addresses);

  ControlPlane& plane_;
  std::shared_ptr<Pairs> pairs_;
  std::vector<Descriptor> sockets_;  // listening ones at first
};

}  // namespace limber
