#include "allocations.hpp"

#include <algorithm>

namespace limber::cli {

int default_replicas_per_node(const MeasuredRange& range) {
  return range.max_nodes > 1 ? std::clamp(range.max_replicas_per_node, 1, kMaxPlannedReplicas)
                             : kMaxPlannedReplicas;
}

int default_max_replicas(const MeasuredRange& range) {
  return 2 * std::clamp(range.max_replicas, 4, kMaxPlannedReplicas / 2);
}

std::set<int> replica_counts(int most, int per_node) {
  std::set<int> counts{most, std::min(per_node, most)};
  for (int count = 1; count <= std::min(most, 8); ++count) counts.insert(count);
  for (int power = 8; power < most; power *= 2) {
    for (const int count : {power * 3 / 2, power * 2}) {
      const int whole_nodes = count < per_node ? count : count / per_node * per_node;
      if (whole_nodes <= most) counts.insert(whole_nodes);
    }
  }
  return counts;
}

std::vector<Allocation> packed_on_nodes(const std::set<int>& counts, int per_node) {
  std::vector<Allocation> allocations;
  allocations.reserve(counts.size());
  for (const int count : counts) allocations.push_back({(count - 1) / per_node + 1, count});
  return allocations;
}

}  // namespace limber::cli
