#pragma once

#include <vector>

#include "model_state.hpp"
#include "priors.hpp"

namespace limber::fitting {

/// How far timings lie from the model, as deviations of their logarithms.
struct Scatter {
  double compute = 0;
  double optim = 0;
};

/// The most probable terms of a form, given some rows.
struct Estimate {
  std::vector<double> x;  ///< The form's unknowns.
  Scatter scatter;
  Terms<double> terms{};
  Terms<Terms<double>> log_covariance{};
  double optim_freedom = 0;  ///< Optimizer step timings, less the unknowns that they settle.
  double surprise = 0;       ///< -2 log evidence. Of two forms, the rows favour the lower.
};

/// Fits from several starts, so as not to end in a local minimum. For a modest number of rows.
Estimate estimate_afresh(const Form& form, const TimedRows& rows);

/// Fits from an earlier estimate of the same form.
Estimate refine(const Form& form, const TimedRows& rows, const Corrections& corrections,
                const Estimate& start);

}  // namespace limber::fitting
