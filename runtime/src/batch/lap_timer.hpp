#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "limber/metrics/profile.hpp"

namespace limber {

/// A short run of steps at one size: just enough of them to time it.
struct Lap {
  double pace = 0;     ///< Seconds for an optimizer step, without the slowest quarter.
  double mean = 0;     ///< With those too, unless they were a stall.
  ProfileRow counted;  ///< The steps behind `mean`.
};

/// Cuts the growth of profile rows into laps. It allocates nothing.
class LapTimer {
 public:
  /// Turns to another row. What it holds already belongs to no lap.
  void begin(const ProfileRow& row);

  /// The lap that the row's latest steps complete, if any.
  std::optional<Lap> read(const ProfileRow& row);

 private:
  static constexpr std::size_t kLegs = 16;

  Lap finish_lap();
  bool is_stall(double excess);

  ProfileRow seen_;
  std::array<ProfileRow, kLegs> legs_;  // one step each, or several very fast ones
  std::size_t legs_done_ = 0;
  double seconds_ = 0;
  std::array<double, 5> excesses_{};  // of the latest laps' means over their paces
  std::size_t laps_ = 0;
};

/// Seconds for one of the row's optimizer steps.
double mean_step(const ProfileRow& row);

/// `row` as if every step had taken `factor` times as long.
ProfileRow slowed(ProfileRow row, double factor);

}  // namespace limber
