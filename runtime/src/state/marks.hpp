#pragma once

#include <optional>
#include <string>

#include "common/job_context.hpp"
#include "common/time_share.hpp"
#include "state/replay.hpp"
#include "state/state_copy.hpp"
#include "telemetry/telemetry.hpp"

namespace limber {

/// Knows which bytes a save must write for a resume to be exact. In a training pass those are the
/// live states. Outside one, plain code may be half way through a change, so they are the states
/// as they stood at the last *mark*, an epoch's start or a pass's end, with what each job.once has
/// changed since. Every rank keeps that copy if it is small, and otherwise two do.
class Marks {
 public:
  enum class Source {
    kLive,
    kAfterStep,  ///< Live too, but the trainer has yet to finish what follows a step.
    kCopy,
    kSaved,  ///< The newest checkpoint has all that counts.
    kNone,   ///< This rank cannot save.
  };

  /// `held` is what the group starts from, and is let go once the job has moved on.
  Marks(const JobContext& job, const StateRegistry& states, Telemetry& telemetry, HeldState& held);

  [[nodiscard]] Source source() const { return replay_.awaits_once() ? Source::kSaved : source_; }
  /// What a resume would lose if this rank saved now; empty if nothing.
  [[nodiscard]] std::string loss() const;
  [[nodiscard]] bool exact() const;
  [[nodiscard]] bool frozen() const { return frozen_; }

  /// The live states are exactly those of `point`.
  void reach(const ResumePoint& point);
  /// The same, and plain code is about to run.
  void set(const ResumePoint& point);
  /// The same outside all loops, where a job.once saves, and so is worth any copy.
  void set_at_rest(const ResumePoint& point);
  void leave_step();
  void note_restored(OnceJournal journal);
  /// Nothing that follows counts, so that the source stays for the rest of the launch.
  void freeze(Source source);

  struct Hashes {
    std::map<std::string, std::uint64_t> by_state;
    bool with_large = false;
  };

  /// Before a job.once. Nothing unless this rank has a copy.
  std::optional<Hashes> hash_before_once();
  /// After it. Only what it has changed is copied again, since the rest may be in mid-swap.
  void note_once(const ResumePoint& point, const std::optional<Hashes>& before);

  /// Copies the live states whatever the time that it takes, if there is room.
  void copy_live(bool with_large);
  [[nodiscard]] StateCopy& copy() { return copy_; }
  [[nodiscard]] Replay& replay() { return replay_; }
  /// While it returns true, the copy's large states are being written and must not change.
  std::function<bool()> copy_in_use = [] { return false; };

 private:
  void hold(const ResumePoint& point, bool at_any_cost);
  Hashes hash_states(bool with_large);
  void give_up_if_not_keeper();

  const JobContext& job_;
  const StateRegistry& states_;
  Telemetry& telemetry_;
  HeldState& held_;
  const bool keeps_large_;
  StateCopy copy_{states_};
  Replay replay_{states_, copy_, held_, job_.job_log};
  OnceJournal journal_;  // since the mark
  bool at_rest_ = false;
  TimeShare time_{0.007};
  Source source_ = Source::kLive;
  bool copy_is_live_ = false;  // nothing has run since it was taken
  bool frozen_ = false;
};

}  // namespace limber
