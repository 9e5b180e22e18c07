#pragma once

#include <cstdint>
#include <map>

#include "terms.hpp"

namespace limber::fitting {

/// Factors by local batch: interpolated in its logarithm, and level beyond the ends.
using BatchFactors = std::map<std::int64_t, double>;

double factor_at(const BatchFactors& factors, std::int64_t local_bsz);

/// What the rows of each measured allocation showed beyond the terms, as a guide to the allocations
/// near it. Nearest are those with as many replicas on a node, since they are crowded alike.
class Anchors {
 public:
  struct Anchor {
    double compute = 1;
    BatchFactors step;  ///< On the optimizer step that has that compute.
  };

  void add(Allocation allocation, Anchor anchor);
  [[nodiscard]] const std::map<Allocation, Anchor>& all() const { return anchors_; }

  /// What the other allocations say of this one. It fades to no factor far from all of them.
  [[nodiscard]] Factors around(Allocation allocation, std::int64_t local_bsz) const;

 private:
  // In doublings.
  struct Position {
    explicit Position(Allocation allocation);

    double nodes;
    double per_node;
    double on_fullest_node;
  };

  std::map<Allocation, Anchor> anchors_;
  std::map<Allocation, Position> positions_;
};

}  // namespace limber::fitting
