#pragma once

#include <array>
#include <cstddef>
#include <optional>

#include "limber/metrics/profile.hpp"

namespace limber {

/// A short run of steps at one size: just enough of them to time it.
struct Lap {
  double pace = 0;       ///< Seconds for an optimizer step, without stalls.
  ProfileRow unstalled;  ///< The steps that count.
};

/// Cuts the growth of one profile row into laps. It allocates nothing.
class LapTimer {
 public:
  /// What `row` holds already belongs to no lap.
  explicit LapTimer(const ProfileRow& row = {}) : seen_(row) {}

  /// The lap that the row's latest steps complete, if any.
  std::optional<Lap> read(const ProfileRow& row);

 private:
  static constexpr std::size_t kLegs = 16;

  Lap finish_lap();

  ProfileRow seen_;
  std::array<ProfileRow, kLegs> legs_;  // one step each, or several very fast ones
  std::size_t legs_done_ = 0;
  double seconds_ = 0;
};

/// `row` as if every step had taken `factor` times as long.
ProfileRow slowed(ProfileRow row, double factor);

}  // namespace limber
