#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <vector>

#include "limber/base/internal/descriptor.hpp"
#include "limber/collective/internal/control_plane.hpp"

namespace limber {

/// Zeroed, page-aligned memory, unmapped with its last owner.
using Mapping = std::shared_ptr<std::byte>;

Mapping map_private(std::size_t bytes);

/// The ranks that this one shares memory with: its node's, or itself alone where that fails.
///
/// The memory is anonymous and passed by descriptor, so it leaves nothing behind after SIGKILL and
/// is not bound by the size of /dev/shm.
class MemoryDomain {
 public:
  /// Collective.
  MemoryDomain(ControlPlane& plane, bool enabled, const Logger& log);

  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] int size() const { return size_; }
  /// The ranks of every domain in the group.
  [[nodiscard]] const std::vector<std::vector<int>>& domains() const { return domains_; }

  /// Collective. `tag` must be equal on all ranks.
  Mapping map_shared(const std::string& tag, std::size_t bytes);

 private:
  ControlPlane& plane_;
  int index_ = 0;
  int size_ = 1;
  std::vector<std::vector<int>> domains_;
  std::vector<Descriptor> sockets_;  // the leader's to each member, or a member's to the leader
};

}  // namespace limber
