#pragma once

#include "model_state.hpp"
#include "timings.hpp"

namespace limber::fitting {

/// Corrections for the batch sizes whose compute the terms miss on every allocation.
Corrections correct_batches(const Terms<double>& terms, const TimedRows& rows);

/// Adds corrections for the allocations that the terms miss at every batch size.
void correct_allocations(const Terms<double>& terms, const TimedRows& rows,
                         Corrections& corrections);

/// Adds an anchor for each allocation, after its corrections.
void add_anchors(const Terms<double>& terms, const TimedRows& rows, Corrections& corrections);

}  // namespace limber::fitting
