#pragma once

#include <cstdint>

#include "limber/base/internal/check.hpp"
#include "limber/fit/model.hpp"

namespace limber {

inline void validate(Allocation allocation, std::int64_t local_bsz = 1) {
  require(allocation.num_nodes >= 1, "num_nodes", allocation.num_nodes, "be at least 1");
  require(allocation.num_replicas >= 1, "num_replicas", allocation.num_replicas, "be at least 1");
  if (allocation.num_nodes > allocation.num_replicas) {
    require(false, "num_nodes", allocation.num_nodes,
            fmt::format("be at most num_replicas ({})", allocation.num_replicas));
  }
  require(local_bsz >= 1, "local_bsz", local_bsz, "be at least 1");
}

}  // namespace limber
