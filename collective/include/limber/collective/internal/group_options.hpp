#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "limber/base/error.hpp"
#include "limber/base/internal/time.hpp"

namespace limber {

struct Timeouts {
  Seconds start{300};        ///< For all ranks to join.
  Seconds heartbeat{30};     ///< Of silence, after which a rank counts as frozen.
  Seconds collective{1800};  ///< For a living rank to reach a collective.
};

/// Where rank 0 listens, when the ranks do not meet through the job directory.
struct Coordinator {
  std::string host;
  std::uint16_t port = 0;
  std::string token;
};

struct GroupOptions {
  int rank = 0;
  int size = 1;
  std::filesystem::path directory;
  std::optional<Coordinator> coordinator;
  std::string launch_id;         ///< Only ranks with equal ids meet.
  std::uint64_t generation = 0;  ///< Rank 0's; the others learn it from there.
  std::string interface;         ///< For traffic between nodes; empty picks one.
  Timeouts timeouts;
  std::function<bool()> cancelled = [] { return false; };  ///< Polled while waiting for peers.
  /// Polled too. Whether events have overtaken this group, which then cannot form.
  std::function<bool()> overtaken = [] { return false; };
};

/// Ends a group for good. Every rank that is still in it gets the same one.
class GroupFailure : public Error {
 public:
  enum class Kind : std::uint8_t {
    kPeerLost,   ///< A rank died, froze, failed or never came.
    kMismatch,   ///< Ranks called different collectives.
    kBadLaunch,  ///< Ranks disagree about the group.
    kCancelled,  ///< A rank was told to stop before the group was complete.
  };

  GroupFailure(Kind kind, const std::string& message) : Error(message), kind_(kind) {}
  [[nodiscard]] Kind kind() const { return kind_; }

 private:
  Kind kind_;
};

}  // namespace limber
