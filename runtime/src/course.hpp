#pragma once

#include <map>
#include <optional>
#include <string>

#include "limber/runtime/internal/job_record.hpp"

namespace limber {

/// Follows the program through its epochs and passes, and knows which of them a restart must skip.
/// It changes the record the same way on every rank, and never communicates.
class Course {
 public:
  struct Goal {
    double epochs = 0;
    bool effective = false;
  };

  Course(JobRecord& record, std::optional<std::int64_t> step_limit)
      : record_(record), step_limit_(step_limit) {}

  void open_loop(Goal goal);
  [[nodiscard]] bool in_loop() const { return goal_.has_value(); }
  /// Whether the program is in the code after a loop over epochs.
  [[nodiscard]] bool past_a_loop() const { return section_ > 0 && !in_loop(); }
  [[nodiscard]] bool has_epoch() const;
  void begin_epoch();
  void end_epoch();
  /// With `for_good`, as after `break`, a rerun skips the loop whatever its goal.
  void close_loop(bool for_good);

  /// The program's section, and the epoch.
  [[nodiscard]] std::pair<int, int> place() const { return {section_, record_.epoch}; }

  /// False if this pass ended before a restart.
  bool begin_pass(const std::string& loader);
  /// Whether the goal, a finish or the step limit allows another step.
  [[nodiscard]] bool wants_step() const;
  void end_pass(const std::string& loader);
  /// An exception left the pass, which goes on if the loader is iterated again.
  void suspend_pass(const std::string& loader) { --passes_begun_[loader]; }
  /// Differs for every pass of every loader.
  [[nodiscard]] std::uint64_t pass_seed(const std::string& loader) const;

  /// The name under which job.once is recorded here.
  [[nodiscard]] std::string once_key(const std::string& name) const;

  [[nodiscard]] double fraction_done() const;

 private:
  [[nodiscard]] bool replaying() const { return section_ < record_.section; }
  [[nodiscard]] bool at_step_limit() const { return step_limit_ && record_.step >= *step_limit_; }
  [[nodiscard]] bool goal_reached() const;
  [[nodiscard]] double epochs_done() const;
  void move_record_to(int section);
  void clear_passes();

  JobRecord& record_;
  std::optional<std::int64_t> step_limit_;
  std::optional<Goal> goal_;
  int section_ = 0;
  std::map<std::string, int> passes_begun_;  // by this process, in this epoch
  bool pass_cut_short_ = false;              // by the step limit, which a rerun may raise
  double last_fraction_ = 0;
};

}  // namespace limber
