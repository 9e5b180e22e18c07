#pragma once

#include <atomic>
#include <variant>

#include "elastic/notes.hpp"
#include "limber/checkpoint/internal/lease.hpp"
#include "limber/collective/internal/control_plane.hpp"
#include "limber/runtime/settings.hpp"

namespace limber {

/// How a group ended for one rank.
struct GroupOutcome {
  enum class Cause {
    kEnd,     ///< The job has ended, or this rank's part in it, with `code`.
    kChange,  ///< The ranks agreed that some come or go.
    kLoss,
    kSetUpFailed,  ///< In a later group, before the trainer was back where the job had been.
  };

  Cause cause = Cause::kEnd;
  int code = exit_code::kFailed;
  bool began_trainer = false;
  bool caught_up = false;
  bool stepped = false;
};

/// A process's way from group to group, in a job that resizes without a restart. Between groups,
/// members meet in the job directory, and one of them claims the next generation with its roster.
class Membership {
 public:
  /// The group to take part in, or this process's exit code.
  using Next = std::variant<GroupOptions, int>;

  Membership(const Settings& settings, const GroupOptions& launch, std::optional<Lease>& lease,
             LeaseHooks hooks, HeldState& held, Logger log);

  /// Joins the job that runs in the directory, or else begins one as the launcher says.
  Next arrive();
  /// For a launch that does not opt in. Throws a UsageError if an elastic job runs there.
  void require_vacant();
  /// On the launch's rank 0, once it has the lease.
  void note_starting();
  /// Collective, once a group has formed.
  void note_formed(ControlPlane& plane);
  /// Keeps the others from going on without this rank.
  void end_job(int code);
  void note_gpu(int index) { self_.gpu = index; }
  Next go_on_after(const GroupOutcome& outcome);

  /// Whether the group was formed by a change, and not by a launcher.
  [[nodiscard]] bool changed() const { return changed_; }
  [[nodiscard]] const ElasticRoster& roster() const { return roster_; }
  /// How many processes wait to join.
  [[nodiscard]] int joiners() const;
  [[nodiscard]] int free_gpu() const;

 private:
  // arrival.cpp
  [[nodiscard]] bool finished(const ElasticStatus& status) const;
  bool runs(const ElasticStatus& status);
  Next begin_job();
  std::optional<int> await_admission();
  void require_same_program(const ElasticRoster& roster) const;

  // membership.cpp
  bool meet(bool objects);
  std::optional<int> find_place();
  void adopt(const ElasticStatus& status);
  std::optional<int> save_and_end(int code);
  bool fetch_state();
  [[nodiscard]] GroupOptions group_options() const;
  [[nodiscard]] bool is_broken() const;
  Next settle(std::optional<int> code, bool placed, bool objects);

  [[nodiscard]] const std::string& id() const { return self_.contact.id; }
  [[nodiscard]] GenerationNotes notes() const { return {directory_.locate(), generation_}; }
  [[nodiscard]] ElasticStatus read_status() const;
  [[nodiscard]] std::vector<Member> waiting_joiners() const;
  void watch(const ElasticRoster& roster);
  [[nodiscard]] int count(const ElasticRoster& roster, Reach reach) const;

  const Settings& settings_;
  const GroupOptions& launch_;
  std::optional<Lease>& lease_;
  const LeaseHooks hooks_;
  HeldState& held_;
  Logger log_;
  const JobDirectory directory_;
  const std::map<std::string, std::string> program_;
  const Clock::time_point start_deadline_;
  std::atomic<std::uint64_t> generation_ = 0;  // 0 until it has been in a group
  ElasticRoster roster_;
  std::optional<int> ending_;  // of that generation, when it was adopted
  bool changed_ = false;
  bool ended_job_ = false;
  int fruitless_groups_ = 0;
  Reception reception_;
  Member self_;
};

/// Between looks at the directory: brief at first, and longer as the wait goes on.
void pause_since(Clock::time_point began);

}  // namespace limber
