#pragma once

#include <cmath>

#include "limber/base/internal/cgroup.hpp"
#include "limber/collective/internal/control_plane.hpp"

namespace limber {

/// False under a CPU quota below one core for each of the node's ranks, where a rank that spins
/// uses up the time of those that it waits for.
inline bool spinning_is_free(const ControlPlane& plane) {
  return cpu_quota().value_or(INFINITY) >= static_cast<double>(plane.neighbours().size());
}

}  // namespace limber
