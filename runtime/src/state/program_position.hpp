#pragma once

#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>

#include "limber/base/internal/logger.hpp"
#include "limber/runtime/internal/job_record.hpp"

namespace limber {

/// Follows the program through its epochs and passes, and knows which of them a restart must skip.
/// It changes the record the same way on every rank, and never communicates.
class ProgramPosition {
 public:
  struct Goal {
    double epochs = 0;
    bool effective = false;
  };

  ProgramPosition(JobRecord& record, std::optional<std::int64_t> step_limit, Logger log);

  /// Returns whether it goes on in the middle of an epoch that an exception has left.
  bool open_loop(Goal goal);
  [[nodiscard]] bool in_loop() const { return goal_.has_value(); }
  /// Whether set-up has ended.
  [[nodiscard]] bool any_begun() const { return section_ > 0 || !passes_begun_.empty(); }
  /// Whether some training is done, and the program is in neither a loop nor a pass.
  [[nodiscard]] bool at_rest() const;
  /// Whether the program has come as far as the checkpoint that it resumed from.
  [[nodiscard]] bool caught_up() const;
  [[nodiscard]] bool has_epoch() const;
  void begin_epoch();
  /// Throws if the loop would never end.
  void require_progress() const;
  void end_epoch();
  /// With `for_good`, as after `break`, a rerun skips the loop whatever its goal.
  void close_loop(bool for_good);
  /// An exception left the loop, which goes on if it is the next to be opened.
  void suspend_loop();
  /// For a loop that has no epoch from its start.
  void note_empty_loop();
  /// Throws if the program never reached the loop in which its checkpoint was taken.
  /// `went_on` if the launch had begun before this group.
  void end_program(bool went_on);

  /// The program's section, and the epoch.
  [[nodiscard]] std::pair<int, int> place() const { return {section_, record_.epoch}; }

  /// False if this pass ended before a restart.
  bool begin_pass(const std::string& loader);
  /// Whether the goal, a finish or the step limit allows another step.
  [[nodiscard]] bool wants_step() const;
  /// `by_trainer` if it has left the pass itself, which no step limit has then cut short.
  void end_pass(const std::string& loader, bool by_trainer);
  /// An exception left the pass, which goes on if the loader is iterated again.
  void suspend_pass(const std::string& loader) { --passes_begun_[loader]; }
  /// Differs for every pass of every loader.
  [[nodiscard]] std::uint64_t pass_seed(const std::string& loader) const;

  /// What stands in the record once a job.once of that name has run here.
  [[nodiscard]] std::string once_key(const std::string& name) const;
  /// Refuses loops and passes meanwhile.
  void run_once(const std::string& name, const std::function<void()>& action);

  /// A place in the program's current section.
  [[nodiscard]] ResumePoint point(std::string event) const { return {section_, std::move(event)}; }
  /// In the loader's next pass.
  [[nodiscard]] ResumePoint next_pass(const std::string& loader) const;
  /// Whether the step limit has left out training that the program asked for.
  [[nodiscard]] bool cut_short() const { return cut_short_; }

  [[nodiscard]] double fraction_done() const;

 private:
  [[nodiscard]] bool replaying() const { return section_ < record_.section; }
  [[nodiscard]] bool at_step_limit() const { return step_limit_ && record_.step >= *step_limit_; }
  [[nodiscard]] bool goal_reached() const;
  [[nodiscard]] double epochs_done() const;
  void refuse_inside_once(std::string_view what) const;
  void warn_of_missed_passes();
  void move_record_to(int section);
  void clear_passes();

  JobRecord& record_;
  std::optional<std::int64_t> step_limit_;
  Logger log_;
  std::int64_t first_step_;  // of this launch
  std::optional<Goal> goal_;
  int section_ = 0;
  bool loop_suspended_ = false;
  std::optional<std::string> running_once_;
  std::optional<double> done_before_epoch_;  // unset in an epoch that was resumed
  std::map<std::string, int> passes_ahead_;  // in the checkpoint, and not yet reached again
  std::map<std::string, int> passes_begun_;  // by this process, in this epoch
  bool cut_short_ = false;                   // by the step limit, which a rerun may raise
  std::set<std::string> with_passes_;        // the loaders whose passes the record counts
  bool any_epoch_ = false;
  std::string why_nothing_ran_;
  double last_fraction_ = 0;
};

}  // namespace limber
