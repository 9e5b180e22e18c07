#pragma once

#include <memory>
#include <set>
#include <string>

#include "limber/checkpoint/internal/background_saver.hpp"
#include "state/state_registry.hpp"

namespace limber {

/// A rank's one copy of the states, for marks and background saves alike. The first few MiB are
/// always copied; the large rest only if the caller and the free memory allow.
class StateCopy {
 public:
  explicit StateCopy(const StateRegistry& states) : states_(states) {}

  /// Where memory is ample, readies a new state's buffer, so that its first copy meets no page
  /// faults. `bytes` may serve as that.
  void reserve(const TrackedState& state, std::string bytes);

  /// Uses the memory of `spare` for later copies, once nothing else refers to it.
  void adopt(std::shared_ptr<Snapshot> spare) { large_ = std::move(spare); }

  /// Gives up a state's buffer, which spoils the copy until the next take().
  std::string lend(const std::string& name);

  /// While the result of share() is in use, `with_large` makes a second copy.
  void take(bool with_large);
  /// The large states alone.
  void take_large();
  /// Copies one state again, or leaves it out if it is large and not `with_large`.
  void retake(const TrackedState& state, bool with_large);
  /// Adds a state of Limber's own, until the next take().
  void add(const std::string& name, std::string bytes) { small_[name] = std::move(bytes); }
  /// Counts all large states as missing.
  void distrust_large() { missing_ = large_names_; }

  /// Null if the copy lacks that state.
  [[nodiscard]] const std::string* find(const std::string& name) const;
  [[nodiscard]] bool is_large(const std::string& name) const { return large_names_.contains(name); }
  /// The states that were left out.
  [[nodiscard]] const std::set<std::string>& missing() const { return missing_; }
  [[nodiscard]] bool has_large() const { return !large_names_.empty(); }

  /// Of a copy with nothing missing. Its large states are not copied again, so if it has any, an
  /// earlier result must be out of use.
  std::shared_ptr<Snapshot> share();
  /// Gives the missing states as they are now.
  void emit(const BackgroundSaver::Emit& emit) const;

 private:
  const StateRegistry& states_;
  StateBytes small_;
  std::shared_ptr<Snapshot> large_ = std::make_shared<Snapshot>();  // also holds stale buffers
  std::set<std::string> large_names_;
  std::set<std::string> missing_;
};

/// What copies may take of the free memory.
std::size_t room_for_copies();

}  // namespace limber
