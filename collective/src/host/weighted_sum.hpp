#pragma once

#include <cstddef>
#include <span>

namespace limber {

struct Term {
  const float* values = nullptr;
  float coefficient = 1;
};

struct Norms {
  double terms = 0;   ///< Σ coefficient·|values|²
  double result = 0;  ///< |Σ coefficient·values|²
};

/// Writes Σ coefficient·values, over the elements [begin, end), to every target, and takes the
/// norms in the same pass. There is at least one term, and a target may be one of them. Terms are
/// added in order, with the widest vectors that this processor has. With `factors`, each element's
/// square counts by its factor in the norms.
Norms weighted_sum(std::span<const Term> terms, std::span<float* const> targets, std::size_t begin,
                   std::size_t end, const float* factors = nullptr);

}  // namespace limber
