#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "limber/base/internal/time.hpp"
#include "limber/checkpoint/internal/snapshot.hpp"

namespace limber {

/// A timeout that several waits share. Slices are counted instead of the clock being read, so that
/// time for which the process is suspended does not count.
struct Patience {
  /// Whether `condition` came to hold.
  template <class Condition>
  bool wait(std::condition_variable& changed, std::unique_lock<std::mutex>& lock,
            const Condition& condition) {
    constexpr Seconds kSlice{0.05};
    while (!condition() && left > Seconds(0)) {
      const Clock::time_point began = Clock::now();
      changed.wait_for(lock, kSlice, condition);
      left -= std::min<Seconds>(kSlice, Clock::now() - began);
    }
    return condition();
  }

  Seconds left;
};

/// Takes states from the thread that serialises them to the one that writes them, in a few MiB.
class PiecePipe {
 public:
  /// Waits for room. If patience runs out, the pipe is abandoned.
  void put(const std::string& name, std::string_view bytes, Patience& patience);
  void finish();
  /// From either end. put() then does nothing, and take() throws.
  void abandon();

  std::optional<StatePiece> take();

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<StatePiece> pieces_;
  std::size_t bytes_ = 0;
  bool finished_ = false;
  bool abandoned_ = false;
};

}  // namespace limber
