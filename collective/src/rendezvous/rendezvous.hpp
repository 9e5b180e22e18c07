#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "limber/collective/internal/group_options.hpp"
#include "link/transport.hpp"

namespace limber {

/// How to reach rank 0.
struct Invitation {
  std::vector<std::string> hosts;  ///< To be tried in turn.
  std::uint16_t port = 0;
  std::string secret;
};

/// False where the ranks meet at a coordinator. One without a port is only a rank's best guess at
/// rank 0's host, which it tries before those that the directory lists.
bool meets_in_directory(const GroupOptions& options);

/// Rank 0's side of the rendezvous: listens, and says where in the job directory unless there is a
/// coordinator address. It listens on loopback alone until a rank on another node asks for more.
class RendezvousListener {
 public:
  RendezvousListener(const GroupOptions& options, Transport& transport);
  RendezvousListener(const RendezvousListener&) = delete;
  RendezvousListener& operator=(const RendezvousListener&) = delete;
  ~RendezvousListener();

  /// Call now and then while ranks are missing. It also lets in other nodes, once one asks.
  void keep_published();

 private:
  void admit_other_nodes();
  void publish() const;

  const GroupOptions& options_;
  Transport& transport_;
  std::string secret_;
  std::string nonce_;
  std::uint16_t local_port_ = 0;
  std::optional<Invitation> outward_;
};

/// The other ranks' side. Nothing while rank 0 has not published an address for this rank; what it
/// returns may be left from an earlier launch.
std::optional<Invitation> find_invitation(const GroupOptions& options);

}  // namespace limber
