#pragma once

#include <optional>
#include <vector>

#include "timings.hpp"

namespace limber::fitting {

/// A term that a fit may move, and a normal belief about its unknown x before any row is seen.
///
/// The term is exp(x) times its anchor, or, if it has a narrow range, the logistic of x over it.
struct FreeTerm {
  Term term;
  double mean;
  double deviation;
  std::optional<Term> anchor;  ///< An earlier term.
};

/// The terms that a fit may move. The others stay neutral.
using Form = std::vector<FreeTerm>;

/// The beliefs are centred on the rows' own time and batch scales, so no unit is preferred.
Form make_form(ModelKind kind, const TimedRows& rows);

/// Whether the rows can tell the optimizer's update from compute.
bool shows_update_time(const TimedRows& rows);

}  // namespace limber::fitting
