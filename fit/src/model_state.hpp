#pragma once

#include <cstdint>
#include <map>

#include "anchors.hpp"
#include "limber/fit/model.hpp"
#include "terms.hpp"

namespace limber {
namespace fitting {

/// What holds only where it was measured: kernels favour some batch sizes, and an allocation may
/// oversubscribe cores or cross a slow link.
struct Corrections {
  BatchFactors batches;  ///< On compute.
  std::map<Allocation, Factors> allocations;
  Anchors anchors;  ///< For the allocations that were not measured.

  [[nodiscard]] Factors at(Allocation allocation, std::int64_t local_bsz) const;
};

/// The parts of a prediction's error, all in natural logarithms.
struct Uncertainty {
  double row_deviation = 0;           ///< Of measured rows around the model.
  double deviation_per_doubling = 0;  ///< Of the formula itself, outside the measured range.
  Terms<Terms<double>> covariance{};  ///< Of the terms.

  // These lean one way, and hold only on more nodes than were measured. Format 1 has neither.
  double slower_per_doubling = 0;  ///< Of the whole step, upwards alone.
  double unmeasured_link = 0;      ///< Of the traffic time, of which a step hides the lower end.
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
