#pragma once

#include <cstdint>

namespace limber {

/// Picks global steps by their numbers alone, so a resumed job picks what an unbroken one would.
struct StepSchedule {
  std::int64_t every = 0;  ///< The last `active` steps up to each multiple; 0 for none.
  std::int64_t active = 1;
  std::int64_t first = 0;  ///< One inclusive window; both 0 for none.
  std::int64_t last = 0;

  [[nodiscard]] constexpr bool any() const { return every > 0 || last > 0; }

  [[nodiscard]] constexpr bool covers(std::int64_t step) const {
    return (first <= step && step <= last) || (every > 0 && (step - 1) % every >= every - active);
  }

  /// Periodic windows that overlap the single one are part of it.
  [[nodiscard]] constexpr bool ends_window(std::int64_t step) const {
    return first <= step && step <= last ? step == last : every > 0 && step % every == 0;
  }
};

}  // namespace limber
