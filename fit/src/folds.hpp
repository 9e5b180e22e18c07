#pragma once

#include <cstddef>
#include <vector>

#include "timings.hpp"

namespace limber::fitting {

inline constexpr std::size_t kFolds = 5;

struct Folds {
  std::vector<std::size_t> of_row;
  bool whole_allocations = false;
};

/// Deals the rows out for cross-validation. Given enough allocations it keeps each one whole, since
/// a row is easily guessed from its neighbours and people ask about allocations that they have not
/// tried. Rows that are alike go to different folds, so that no fit loses all sight of a batch
/// size.
Folds deal_folds(const TimedRows& rows);

}  // namespace limber::fitting
