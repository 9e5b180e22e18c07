#pragma once

#include <cstddef>

#include "limber/base/internal/time.hpp"

namespace limber {

/// Keeps optional work on the states' bytes within a share of the time since it was made.
class TimeShare {
 public:
  explicit TimeShare(double share) : share_(share) {}

  [[nodiscard]] bool affords(std::size_t bytes) const {
    const double cost = seconds_per_byte_ * static_cast<double>(bytes);
    return spent_ + cost <= kCreditSeconds + share_ * seconds_since(began_);
  }

  /// For work on `bytes` that began at `since` and has just ended.
  void charge(std::size_t bytes, Clock::time_point since) {
    const double seconds = seconds_since(since);
    spent_ += seconds;
    if (bytes >= kBytesToTellPace) seconds_per_byte_ = seconds / static_cast<double>(bytes);
  }

 private:
  static constexpr double kCreditSeconds = 0.05;  // for a launch's first steps
  static constexpr std::size_t kBytesToTellPace = std::size_t{1} << 20;

  double share_;
  Clock::time_point began_ = Clock::now();
  double spent_ = 0;
  double seconds_per_byte_ = 0.5e-9;
};

}  // namespace limber
