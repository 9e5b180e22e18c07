#pragma once

#include <vector>

#include "limber/fit/fit.hpp"
#include "timings.hpp"

namespace limber::fitting {

/// What the rows leave open, each with the measurement that would settle it.
std::vector<DataGap> find_gaps(const TimedRows& rows, const FitOptions& options);

}  // namespace limber::fitting
