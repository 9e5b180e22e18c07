#pragma once

#include <span>
#include <vector>

namespace limber {

struct Straggler {
  int rank = 0;
  double seconds = 0;        ///< Of its own work in a step.
  double peers_seconds = 0;  ///< The median rank's.
};

/// Finds ranks that are persistently slower than their peers. Every rank's step takes equally long,
/// so what is compared is the time outside the reduction.
class StragglerDetector {
 public:
  /// Takes each rank's mean over a round of steps that took `round_seconds`. Returns the ranks to
  /// name now; one that stays slow comes up again every ten minutes.
  std::vector<Straggler> observe(std::span<const double> seconds_per_step, double round_seconds);

 private:
  struct Streak {
    int rounds = 0;
    double since = 0;
    double silent_until = 0;
  };

  double clock_ = 0;
  std::vector<Streak> streaks_;
};

}  // namespace limber
