#include "anchors.hpp"

#include <algorithm>
#include <cmath>

namespace limber::fitting {
namespace {

// In doublings of the replicas on a node: where an anchor's weight ends, and where it has halved.
// One more replica can cross to another socket, so equal counts matter far more than close ones.
constexpr double kReach = 0.6;
constexpr double kHalfWeight = 0.15;
// The terms count as much as this many anchors at no distance.
constexpr double kWeightOfTerms = 0.04;
// Between one node and several, a miss may be the link's and not the node's.
constexpr double kAcrossTheLink = 0.02;

}  // namespace

double factor_at(const BatchFactors& factors, std::int64_t local_bsz) {
  if (factors.empty()) return 1;
  const auto above = factors.lower_bound(local_bsz);
  if (above == factors.end()) return factors.rbegin()->second;
  if (above == factors.begin() || above->first == local_bsz) return above->second;
  const auto below = std::prev(above);
  const auto distance = [&](std::int64_t size) {
    return std::log1p(static_cast<double>(size - below->first) / static_cast<double>(below->first));
  };
  return std::lerp(below->second, above->second, distance(local_bsz) / distance(above->first));
}

Anchors::Position::Position(Allocation allocation)
    : nodes(std::log2(allocation.num_nodes)),
      per_node(std::log2(allocation.num_replicas) - nodes),
      on_fullest_node(std::log2(replicas_per_node(allocation))) {}

void Anchors::add(Allocation allocation, Anchor anchor) {
  anchors_[allocation] = std::move(anchor);
  positions_.try_emplace(allocation, allocation);
}

Factors Anchors::around(Allocation allocation, std::int64_t local_bsz) const {
  if (anchors_.empty()) return {};
  const Position here(allocation);
  const bool link_was_timed = anchors_.rbegin()->first.num_nodes > 1;
  double total = kWeightOfTerms;
  double compute = 0;
  double step = 0;
  for (const auto& [other, there] : positions_) {
    const double apart = (std::abs(here.per_node - there.per_node) +
                          std::abs(here.on_fullest_node - there.on_fullest_node)) /
                         2;
    if (apart >= kReach || other == allocation) continue;
    const double nodes_apart = here.nodes - there.nodes;
    double weight = (1 - apart / kReach) / (1 + std::pow(apart / kHalfWeight, 2)) /
                    (1 + nodes_apart * nodes_apart);
    if (link_was_timed && (allocation.num_nodes == 1) != (other.num_nodes == 1)) {
      weight *= kAcrossTheLink;
    }
    const Anchor& anchor = anchors_.at(other);
    total += weight;
    compute += weight * std::log(anchor.compute);
    step += weight * std::log(factor_at(anchor.step, local_bsz));
  }
  return {.compute = std::exp(compute / total), .step = std::exp(step / total)};
}

}  // namespace limber::fitting
