#include "limber/metrics/internal/straggler.hpp"

#include <algorithm>

namespace limber {
namespace {

constexpr double kSlowFactor = 1.25;
// Smaller differences come from rank 0's bookkeeping and from caches.
constexpr double kMinExcessSeconds = 200e-6;
constexpr int kMinRounds = 4;
constexpr double kMinSeconds = 1;
constexpr double kRepeatSeconds = 600;

}  // namespace

std::vector<Straggler> StragglerDetector::observe(std::span<const double> seconds_per_step,
                                                  double round_seconds) {
  if (seconds_per_step.empty()) return {};
  std::vector<double> sorted(seconds_per_step.begin(), seconds_per_step.end());
  std::ranges::sort(sorted);
  const double median = sorted[(sorted.size() - 1) / 2];
  const double threshold = std::max(kSlowFactor * median, median + kMinExcessSeconds);

  clock_ += round_seconds;
  streaks_.resize(seconds_per_step.size());
  std::vector<Straggler> named;
  for (int rank = 0; rank < std::ssize(streaks_); ++rank) {
    Streak& streak = streaks_[rank];
    if (seconds_per_step[rank] <= threshold) {
      streak.rounds = 0;
      streak.since = clock_;
    } else if (++streak.rounds >= kMinRounds && clock_ - streak.since >= kMinSeconds &&
               clock_ >= streak.silent_until) {
      streak.silent_until = clock_ + kRepeatSeconds;
      named.push_back({rank, seconds_per_step[rank], median});
    }
  }
  return named;
}

}  // namespace limber
