#pragma once

#include <optional>
#include <string>

#include "common/job_context.hpp"
#include "common/time_share.hpp"
#include "state/state_copy.hpp"
#include "telemetry/telemetry.hpp"

namespace limber {

/// Knows which bytes a save must write for a resume to be exact. In a training pass those are the
/// live states. Outside one, plain code may be half way through a change, so they are the states
/// as they stood at the last *mark*: an epoch's start, a pass's end, or a job.once that changed
/// them. Every rank keeps that copy if it is small, and otherwise two do.
class Marks {
 public:
  enum class Source {
    kLive,
    kAfterStep,  ///< Live too, but the trainer has yet to finish what follows a step.
    kCopy,
    kSaved,  ///< The newest checkpoint has all that counts.
    kNone,   ///< This rank cannot save.
  };

  Marks(const JobContext& job, const StateRegistry& states, Telemetry& telemetry);

  [[nodiscard]] Source source() const { return source_; }
  /// What a resume would lose if this rank saved now; empty if nothing.
  [[nodiscard]] std::string loss() const;
  [[nodiscard]] bool exact() const;
  [[nodiscard]] bool frozen() const { return frozen_; }

  /// The live states are exactly those of `point`.
  void reach(const ResumePoint& point);
  /// The same, and plain code is about to run.
  void set(const ResumePoint& point);
  void leave_step();
  void note_restored() { source_ = Source::kSaved; }
  /// Nothing that follows counts, so that the source stays for the rest of the launch.
  void freeze(Source source);

  /// Before a job.once. Nothing unless this rank has a whole copy, and the time to spare.
  std::optional<std::uint64_t> fingerprint();
  /// After it, with that result. Sets a mark unless the states are known to be unchanged.
  void set_if_changed(const ResumePoint& point, std::optional<std::uint64_t> before);

  /// Copies the live states whatever the time that it takes, if there is room.
  void copy_live(bool with_large);
  [[nodiscard]] StateCopy& copy() { return copy_; }
  /// While it returns true, the copy's large states are being written and must not change.
  std::function<bool()> copy_in_use = [] { return false; };

 private:
  std::uint64_t hash_all();
  void hold(bool may_take_large);

  const JobContext& job_;
  const StateRegistry& states_;
  Telemetry& telemetry_;
  const bool keeps_large_;
  StateCopy copy_{states_};
  TimeShare time_{0.007};
  Source source_ = Source::kLive;
  bool copy_is_live_ = false;  // nothing has run since it was taken
  bool frozen_ = false;
};

}  // namespace limber
