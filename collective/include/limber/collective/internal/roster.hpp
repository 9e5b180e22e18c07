#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "limber/collective/internal/group_options.hpp"

namespace limber {

/// Who is in the group. The same on every rank.
struct Roster {
  std::uint64_t generation = 0;
  std::vector<int> leaders;            ///< For each rank, the lowest rank of its node.
  std::vector<std::string> addresses;  ///< For each rank, its address as other nodes reach it.
  Timeouts timeouts;
};

}  // namespace limber
