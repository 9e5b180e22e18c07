#pragma once

#include <exception>
#include <optional>
#include <string>

#include "common/job_context.hpp"
#include "engine/participants.hpp"
#include "engine/process.hpp"
#include "engine/vote_poller.hpp"
#include "state/checkpointer.hpp"

namespace limber {

/// The points at which a rank votes, saves, stops or gives up. From its construction on, it also
/// handles the group's failure, by saving before the trainer's stack unwinds.
class StopPoints final : VotePoller::Voter {
 public:
  /// On the training thread.
  StopPoints(Process& process, const JobContext& job, Participants& participants,
             Checkpointer& checkpointer);

  [[nodiscard]] Phase phase() const { return phase_; }
  void set_phase(Phase phase) { phase_ = phase; }
  /// The step that is under way, or else the last.
  [[nodiscard]] std::int64_t current_step() const;

  /// Collective; before each optimizer step.
  void between_steps();
  /// Before each batch of an evaluation.
  void between_batches();
  /// Collective; at the start or end of a loop.
  void between_loops();

  void request_checkpoint();
  /// Whether this rank has something to say that should not wait for the next stride.
  [[nodiscard]] bool has_urgent_vote() const;
  /// Whether some rank said so in the step's reduction.
  void set_hurry(bool hurry) { hurry_ = hurry; }
  void note_step_time(double seconds);

  /// For an error that every rank meets at once: all exit with 1, and nothing is saved.
  [[noreturn]] void fail_together(const std::string& message);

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
  void save_if_due();
  [[noreturn]] void stop();
  [[noreturn]] void survive(const GroupFailure& failure);
  [[noreturn]] void interrupt(int code);

  Process& process_;
  const JobContext& job_;
  Participants& participants_;
  Checkpointer& checkpointer_;
  VotePoller poller_{job_.plane, *this};
  Phase phase_ = Phase::kBetweenSteps;
  bool hurry_ = false;
  std::optional<int> interrupted_with_;
  std::exception_ptr late_failure_;
};

int exit_code_for(const GroupFailure& failure);

}  // namespace limber
