#pragma once

#include <map>
#include <memory>
#include <string>

#include "limber/base/internal/logger.hpp"
#include "state/held_state.hpp"
#include "state/once_changes.hpp"
#include "state/state_copy.hpp"

namespace limber {

/// Makes a rerun invisible to tracked state. Plain code runs again from the first loop or pass up
/// to the saved point, and what it does to the states is undone there. What set-up does before that
/// stays. After that point, each job.once that is skipped leaves the states as it did when it ran.
class Replay {
 public:
  /// No mark is in force during a rerun, so it borrows the memory of `copy`. A state that is
  /// still as in `restored` needs none.
  Replay(const StateRegistry& states, StateCopy& copy, const HeldState& restored, Logger log)
      : states_(states), copy_(copy), restored_(restored), log_(std::move(log)) {}

  void resume(ResumePoint saved_at, OnceJournal journal);
  /// For a loop that is entered again after an exception left it at `point`.
  void begin_again(ResumePoint point);

  /// Whether the saved point is still ahead.
  [[nodiscard]] bool pending() const { return !target_.event.empty(); }
  /// Whether changes to the states will be undone there.
  [[nodiscard]] bool rerunning() const { return rerunning_; }
  [[nodiscard]] bool arrived() const { return arrived_; }
  /// Whether, past that point, the checkpoint knows of a change that has yet to be made.
  [[nodiscard]] bool awaits_once() const { return arrived_ && !journal_.empty(); }
  [[nodiscard]] const ResumePoint& target() const { return target_; }

  /// The program is at `point`, past its set-up. Returns whether that is the saved point.
  bool reach(const ResumePoint& point);
  /// In place of the job.once at `point`.
  void skip_once(const ResumePoint& point);
  /// The program goes on to new work, wherever it was saved.
  void end();

  void note_tracked(const TrackedState& state);

 private:
  struct Held {
    std::shared_ptr<std::string> bytes;  // null if there was no room
    std::uint64_t hash = 0;              // in that case
    bool borrowed = false;
  };

  void begin_rerun();
  void arrive();
  void hold(const TrackedState& state);
  void put_back(const std::string& name);

  const StateRegistry& states_;
  StateCopy& copy_;
  const HeldState& restored_;
  Logger log_;
  ResumePoint target_;
  OnceJournal journal_;
  std::map<std::string, Held> held_;
  std::map<std::string, std::uint64_t> rewound_;  // the hashes of the earlier bytes that they got
  bool rerunning_ = false;
  bool arrived_ = false;
};

}  // namespace limber
