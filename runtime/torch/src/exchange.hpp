#pragma once

// Collectives of any size through the control plane, for what the float32 reducers cannot carry.

#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "limber/collective/internal/control_plane.hpp"

namespace limber {

/// Collective. Every rank's bytes, in rank order. Their lengths may differ.
std::vector<std::string> gather_from_ranks(ControlPlane& plane, const std::string& tag,
                                           std::string_view own);

/// Collective. Replaces the values by their sums over the ranks, with the same bits on each.
void sum_over_ranks(ControlPlane& plane, const std::string& tag, std::span<double> values);

}  // namespace limber
