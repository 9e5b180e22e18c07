#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "common/batch_sums.hpp"
#include "common/names.hpp"

namespace limber {

/// One rank's part of the curves that are means over the global batch. The sums travel with the
/// next vote, so a step never waits for them, and ranks need not give the same names.
class StepScalars {
 public:
  /// For the micro-batch that is under way, whose weight may yet change.
  void add(std::string_view name, double value) {
    names_.admit(name);
    micro_batch_.emplace_back(name, value);
  }

  void end_micro_batch(double weight) {
    for (const auto& [name, value] : micro_batch_) {
      if (weight > 0) step_[name] += {value * weight, weight};
    }
    micro_batch_.clear();
  }

  void commit_step(std::int64_t number) {
    if (!step_.empty()) committed_[number] = std::exchange(step_, {});
  }

  void abandon_step() {
    micro_batch_.clear();
    step_.clear();
  }

  BatchSums take_committed() { return std::exchange(committed_, {}); }

 private:
  CurveNames names_{"the name given to step.scalar"};
  std::vector<std::pair<std::string, double>> micro_batch_;
  BatchSums::mapped_type step_;
  BatchSums committed_;
};

}  // namespace limber
