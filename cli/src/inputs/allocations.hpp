#pragma once

#include <set>
#include <vector>

#include "limber/fit/model.hpp"

// The allocations that `limber plan` and `limber report` consider unless they are told others.
namespace limber::cli {

inline constexpr int kMaxPlannedReplicas = 1 << 20;

/// A job that never left one node has not shown how many replicas a node holds, so all fit on one.
int default_replicas_per_node(const MeasuredRange& range);
/// Twice the most that were measured, and at least 8.
int default_max_replicas(const MeasuredRange& range);

/// Every count up to 8, then steps of about half as many again, and the last.
std::set<int> replica_counts(int most, int per_node);
std::vector<Allocation> packed_on_nodes(const std::set<int>& counts, int per_node);

}  // namespace limber::cli
