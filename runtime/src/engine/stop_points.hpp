#pragma once

#include <exception>
#include <optional>
#include <string>

#include "common/job_context.hpp"
#include "engine/divergence_check.hpp"
#include "engine/participants.hpp"
#include "engine/process.hpp"
#include "engine/time_limit.hpp"
#include "engine/vote_poller.hpp"
#include "state/checkpointer.hpp"
#include "telemetry/step_timer.hpp"

namespace limber {

/// In place of an exit code: the ranks have agreed to form another group, or one is lost.
inline constexpr int kGroupChanges = -1;
inline constexpr int kGroupBroken = -2;

/// The points at which a rank votes, saves, stops or gives up. From its construction on, it also
/// handles the group's failure, by saving before the trainer's stack unwinds.
///
/// Where all ranks stand at one exact point, they stop together. In an evaluation they do not, so
/// there rank 0 saves the last mark by itself, and then votes to leave.
class StopPoints final : VotePoller::Voter {
 public:
  /// On the training thread.
  StopPoints(Process& process, const JobContext& job, const StateRegistry& states,
             Participants& participants, Marks& marks, Checkpointer& checkpointer, StepTimer& timer,
             Telemetry& telemetry);

  [[nodiscard]] Phase phase() const { return phase_; }
  void set_phase(Phase phase) { phase_ = phase; }
  /// The step that is under way, or else the last.
  [[nodiscard]] std::int64_t current_step() const;

  /// Collective; before each optimizer step of the pass at `point`.
  void between_steps(const ResumePoint& point);
  /// Before each batch of an evaluation.
  void between_batches();
  /// Collective; at the end of an evaluation.
  void after_evaluation();
  /// Collective. Returns once every rank is here, and all have obeyed the same votes.
  void settle();
  /// Collective, after settle(), where the live states are exactly those of `point`. Does what the
  /// votes have asked for.
  void act_at(const ResumePoint& point);
  /// Collective, after settle(). The same where training may have ended: it saves, and does not
  /// stop.
  void save_at(const ResumePoint& point, const std::string& tag);

  void request_checkpoint();
  /// Whether this rank has something to say that should not wait for the next stride.
  [[nodiscard]] bool has_urgent_vote() const;
  /// Makes that so until the step's reduction.
  void raise_flag() { flag_raised_ = true; }
  /// Whether some rank said so in the step's reduction.
  void set_hurry(bool hurry);
  void note_step_time(double seconds) { time_limit_.note_gap(seconds); }

  /// An exception is about to end the trainer's objects. If a stop is pending, whose signal may
  /// well have caused it, this saves the last whole step.
  void note_unwinding() noexcept;
  [[nodiscard]] bool saved_while_unwinding() const { return saved_while_unwinding_; }

  /// For an error that every rank meets at once: all exit with 1, and nothing is saved.
  [[noreturn]] void fail_together(const std::string& message);

  [[nodiscard]] bool stepped() const { return job_.record.step > first_step_; }
  /// Whether the trainer has come back to where the job was.
  [[nodiscard]] bool caught_up() const { return stepped() || marks_.replay().arrived(); }

  /// The exit code, once the job has been interrupted.
  [[nodiscard]] std::optional<int> interrupted_with() const { return interrupted_with_; }
  /// Throws if the job has been interrupted, even if the trainer swallowed the first Interrupt.
  void check_alive() const;

  /// For destructors: what `action` throws is thrown by the next check_alive().
  template <class Action>
  void defer_failure(const Action& action) noexcept {
    try {
      action();
    } catch (...) {
      late_failure_ = std::current_exception();
    }
  }

 private:
  Vote cast() override;
  void obey(const Vote& result) override;
  void hand_out(std::vector<ReplicaTime> times);
  [[nodiscard]] bool stop_wanted() const;
  std::optional<int> save_to_leave();
  void compare_states();
  void save_if_due();
  void judge_comings_and_goings(const Vote::Fields& agreed);
  void explain_mismatch();
  [[noreturn]] void stop();
  [[noreturn]] void regroup(int why);
  [[noreturn]] void leave(int code);
  [[noreturn]] void survive(const GroupFailure& failure);
  [[noreturn]] void interrupt(int code);

  Process& process_;
  const JobContext& job_;
  Participants& participants_;
  Marks& marks_;
  Checkpointer& checkpointer_;
  StepTimer& timer_;
  Telemetry& telemetry_;
  TimeLimit time_limit_;
  DivergenceCheck divergence_;
  VotePoller poller_{job_.plane, *this};
  Phase phase_ = Phase::kBetweenSteps;
  const std::int64_t first_step_ = job_.record.step;
  bool stop_agreed_ = false;
  bool voted_to_leave_ = false;
  bool leaving_ = false;  // as the others have heard: the next vote may be cast before they act
  bool departure_agreed_ = false;
  bool admission_agreed_ = false;
  bool comparison_agreed_ = false;
  bool in_evaluation_ = false;  // or at its end
  std::optional<Clock::time_point> inexact_since_;
  std::optional<Clock::time_point> leave_at_;  // once a stop has made an inexact save
  Clock::time_point profile_due_;
  bool unwound_ = false;  // since the last point at which all states were alive
  bool saved_while_unwinding_ = false;
  bool flag_raised_ = false;
  bool hurry_ = false;
  std::optional<int> interrupted_with_;
  std::exception_ptr late_failure_;
};

int exit_code_for(const GroupFailure& failure);

}  // namespace limber
