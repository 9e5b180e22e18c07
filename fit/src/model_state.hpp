#pragma once

#include <cstdint>
#include <map>

#include "limber/fit/model.hpp"
#include "terms.hpp"

namespace limber {
namespace fitting {

/// What holds only where it was measured: kernels favour some batch sizes, and an allocation may
/// oversubscribe cores or cross a slow link.
struct Corrections {
  std::map<std::int64_t, double> batches;  ///< On compute; interpolated, and level beyond the ends.
  std::map<Allocation, Factors> allocations;

  [[nodiscard]] Factors at(Allocation allocation, std::int64_t local_bsz) const;
};

/// The three parts of a prediction's error, all in natural logarithms.
struct Uncertainty {
  double row_deviation = 0;           ///< Of measured rows around the model.
  double deviation_per_doubling = 0;  ///< Of the formula itself, outside the measured range.
  Terms<Terms<double>> covariance{};  ///< Of the terms.
};

PolluxParameters to_pollux(const Terms<double>& terms);
Terms<double> from_pollux(const PolluxParameters& parameters);

/// Throws a UsageError for a term out of its range, under its name in a model of that kind.
void validate_terms(const Terms<double>& terms, ModelKind kind);

}  // namespace fitting

/// All that a ThroughputModel holds.
struct detail::ModelState {
  static const ModelState& of(const ThroughputModel& model) { return *model.state_; }
  [[nodiscard]] ThroughputModel to_model() const {
    return ThroughputModel(std::make_shared<const ModelState>(*this));
  }

  ModelKind kind = ModelKind::kDefault;
  PolluxParameters pollux;
  fitting::Terms<double> terms{};
  fitting::Corrections corrections;
  fitting::Uncertainty uncertainty;
  MeasuredRange measured;
};

}  // namespace limber
