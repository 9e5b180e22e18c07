#pragma once

#include <map>
#include <optional>
#include <string>

#include "common/step_layout.hpp"
#include "limber/fit/goodput.hpp"
#include "limber/fit/model.hpp"
#include "limber/metrics/profile.hpp"

namespace limber {

/// Everything that a choice of batch size depends on, but the fitted model.
struct Situation {
  ProfileTable profile;
  Allocation allocation;
  BatchLimits limits;
  GradientNoise noise;
  Split current;
  /// Local batches to time again, and how much too slow each may look.
  std::map<std::int64_t, double> doubts;
  std::optional<std::int64_t> gradient_bytes;
};

struct Decision {
  Split split;
  std::string reason;
  double predicted_gain = 0;  ///< In goodput; 0.1 is 10% more.
};

/// The next batch, or nothing to hold still. It at most doubles the batch, measures sizes that
/// are in doubt, and ignores gains under 1%.
std::optional<Decision> decide(const Situation& situation, const ThroughputModel& model);

}  // namespace limber
