#pragma once

#include "limber/fit/fit.hpp"
#include "model_state.hpp"
#include "timings.hpp"

namespace limber::fitting {

/// Whether any optimizer step was timed across nodes.
bool shows_link(const TimedRows& rows);

/// For rows that do not, sets the terms across nodes and their uncertainty: from the link's speed
/// if the options give it, and else from what is usual.
void assume_link(const TimedRows& rows, const FitOptions& options, detail::ModelState& state);

/// For Pollux's terms, fitted on two nodes. Those cannot tell a cost for each replica on a node
/// from one for each in the job. Takes the first, and the usual growth with the nodes.
void assume_growth(detail::ModelState& state);

}  // namespace limber::fitting
