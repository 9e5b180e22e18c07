#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>

#include "limber/collective/internal/control_plane.hpp"
#include "state/tracked_state.hpp"

namespace limber {

using StateBytes = std::map<std::string, std::string>;

/// The trainer's tracked states, and those from the checkpoint that it has not asked for yet.
class StateRegistry {
 public:
  explicit StateRegistry(ControlPlane& plane) : plane_(plane) {}

  /// A state's bytes, which it may take over if nothing else refers to them.
  using SharedBytes = std::map<std::string, std::shared_ptr<std::string>>;

  void resume_from(SharedBytes saved);
  /// Gives a fresh job states that the trainer may ask for.
  void offer(SharedBytes initial) { unclaimed_ = std::move(initial); }
  /// The job has moved past its checkpoint, so a state that the checkpoint lacks is simply new.
  void note_caught_up() { catching_up_ = false; }

  /// Collective. Loads the state from the checkpoint or from rank 0, and returns the bytes that it
  /// was loaded from, if any. It is tracked for as long as the caller keeps it.
  std::string add(const std::shared_ptr<TrackedState>& state);

  using Visitor = std::function<void(const TrackedState&)>;
  /// The trainer's states, in the order of their names.
  void for_each_tracked(const Visitor& visit) const;
  /// All that a checkpoint holds but the job's record.
  void for_each_saved(const Visitor& visit) const;
  /// Null unless its handle lives.
  [[nodiscard]] std::shared_ptr<const TrackedState> find(const std::string& name) const;
  /// Of all that is saved, when each was last measured.
  [[nodiscard]] std::size_t size() const;

  /// The states whose handles have ended, in this launch or before it.
  [[nodiscard]] std::set<std::string> ended() const;
  [[nodiscard]] bool has_ended(const std::string& name) const;

  void copy_for_rollback();
  void roll_back();

 private:
  std::string take_from_rank_0(const TrackedState& state, const std::string& tag);

  ControlPlane& plane_;
  std::map<std::string, std::weak_ptr<TrackedState>> states_;
  SharedBytes unclaimed_;
  std::set<std::string> ended_before_;
  bool catching_up_ = false;
  bool any_rollback_ = false;
};

}  // namespace limber
