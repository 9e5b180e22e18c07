#pragma once

#include <map>
#include <optional>
#include <string>

#include "limber/runtime/internal/job_record.hpp"
#include "state/state_copy.hpp"
#include "state/state_registry.hpp"

namespace limber {

/// Makes a rerun invisible to tracked state. Plain code runs again from the first loop or pass up
/// to the point where the states were saved, and what it does to them is undone there. What set-up
/// does before that stays.
class Replay {
 public:
  /// No mark is in force during a rerun, so it borrows the memory of `copy`.
  Replay(const StateRegistry& states, StateCopy& copy, ResumePoint saved_at)
      : states_(states), copy_(copy), target_(std::move(saved_at)) {}

  /// Whether the saved point is still ahead.
  [[nodiscard]] bool pending() const { return !target_.event.empty(); }
  /// Whether changes to the states will be undone.
  [[nodiscard]] bool rerunning() const { return held_.has_value(); }
  [[nodiscard]] bool arrived() const { return arrived_; }
  [[nodiscard]] const ResumePoint& target() const { return target_; }

  /// The program is at `point`, past its set-up. Returns whether that has ended the rerun.
  bool reach(const ResumePoint& point);
  /// The program goes on to new work, wherever it was saved.
  void end();
  /// For a loop that is entered again after an exception left it at `point`.
  void begin_again(ResumePoint point);

  void note_tracked(const TrackedState& state);

 private:
  struct Held {
    std::uint64_t hash = 0;
    std::optional<std::string> bytes;  // unless there was no room
    bool borrowed = false;
  };

  void hold_all();

  const StateRegistry& states_;
  StateCopy& copy_;
  ResumePoint target_;
  std::optional<std::map<std::string, Held>> held_;
  bool arrived_ = false;
};

}  // namespace limber
