#pragma once

#include <cstddef>
#include <string>
#include <vector>

#include "limber/metrics/profile.hpp"
#include "terms.hpp"

namespace limber::fitting {

/// A mean time. Its weight is 0 if it was not measured.
struct Timing {
  double log_seconds = 0;
  double weight = 0;

  explicit operator bool() const { return weight > 0; }
  [[nodiscard]] double seconds() const { return std::exp(log_seconds); }
};

/// What one row of the profile says.
struct TimedRow {
  ProfileKey key;
  Shape shape;
  Timing accum;         ///< An accumulation step.
  Timing optim;         ///< An optimizer step.
  Timing unsynced;      ///< An optimizer step less its sync time.
  Timing compute_part;  ///< An optimizer step less its sync and update times, in place of `accum`.
  bool many_steps = false;  ///< Enough that its means are not down to one slow step.
};

using TimedRows = std::vector<TimedRow>;

/// The table's usable rows. Adds to `notes` what was set aside, and throws if that is all.
TimedRows timed_rows(const ProfileTable& table, std::vector<std::string>& notes);

/// Scales the weights to a mean of 1, then discounts the rows that share an allocation.
void balance_weights(TimedRows& rows);

/// At most `limit` rows, spread evenly, that keep the rarer kinds of allocation.
TimedRows thin_out(const TimedRows& rows, std::size_t limit);

MeasuredRange measured_range(const TimedRows& rows);

/// The value below which that share of `values` lies. There must be at least one.
double quantile(std::vector<double> values, double share);

}  // namespace limber::fitting
