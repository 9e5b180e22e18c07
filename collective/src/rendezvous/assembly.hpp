#pragma once

#include <map>
#include <optional>
#include <vector>

#include "limber/base/internal/logger.hpp"
#include "limber/collective/internal/roster.hpp"
#include "link/transport.hpp"

namespace limber {

/// A rank's place in the tree. Rank 0's children are the ranks of its node and the leaders of the
/// other nodes; a leader's children are the ranks of its node.
struct TreePlace {
  Roster roster;
  std::optional<LinkId> parent;
  std::map<int, LinkId> children;  ///< By rank.
  std::vector<LinkEvent> backlog;  ///< From peers that were ready sooner.
};

/// Finds the other ranks and links them up. Throws a GroupFailure that names those missing.
TreePlace assemble(const GroupOptions& options, Transport& transport, const Logger& log);

}  // namespace limber
