#pragma once

#include <array>
#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "limber/base/internal/logger.hpp"
#include "limber/collective/group.hpp"
#include "limber/collective/internal/group_options.hpp"
#include "limber/collective/internal/operation_id.hpp"
#include "limber/collective/internal/roster.hpp"

namespace limber {

struct detail::Operation {
  OperationId id;
  std::string tag;      ///< Says what the operation is; it must be the same on every rank.
  std::string payload;  ///< This rank's contribution; once done, the result.
  Combine combine;
  Clock::time_point started;
  Clock::time_point finished;
  std::atomic<bool> done = false;
};

class Tree;

/// A rank's membership of a group: small reductions over a tree of TCP links, and the detection of
/// lost peers. A thread of its own serves the links, so a slow step is not taken for a freeze.
/// The methods are for the training thread. With one rank there is no socket and no thread.
class ControlPlane {
 public:
  /// Returns once every rank has joined.
  ControlPlane(const GroupOptions& options, Logger log);
  ControlPlane(const ControlPlane&) = delete;
  ControlPlane& operator=(const ControlPlane&) = delete;
  ~ControlPlane();

  [[nodiscard]] Group& group() { return group_; }
  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return static_cast<int>(roster_.leaders.size()); }
  [[nodiscard]] int num_nodes() const { return num_nodes_; }
  [[nodiscard]] const Roster& roster() const { return roster_; }
  /// The ranks of this node, in order.
  [[nodiscard]] const std::vector<int>& neighbours() const { return neighbours_; }

  [[nodiscard]] std::shared_ptr<const detail::Operation> start(Lane lane, std::string tag,
                                                               std::string payload,
                                                               detail::Combine combine);
  const std::string& wait(const detail::Operation& operation);
  /// The time spent in wait() so far.
  [[nodiscard]] Clock::duration waited() const { return Clock::duration(waited_); }

  /// Every rank's payload, in rank order. They may be of any lengths.
  std::vector<std::string> allgather(const std::string& tag, std::string_view payload);
  /// The payload of `root`, which may be of any length.
  std::string broadcast(const std::string& tag, std::string payload, int root = 0);
  void barrier(std::string tag);

  /// Numbers an operation that does not pass through the control plane, for a WaitWatch.
  OperationId enter(Lane lane) { return {lane, ++entered_.at(static_cast<std::size_t>(lane))}; }

  /// Fails the group on every rank, unless it has failed already.
  void fail(const GroupFailure& failure);
  [[nodiscard]] bool failed() const { return failed_; }
  /// Throws the group's failure. Waits read failed() before their own condition, so that what
  /// completed before a peer's departure still counts.
  [[noreturn]] void raise();
  /// Runs on the training thread in place of throwing a GroupFailure, and throws something else.
  void on_failure(std::function<void(const GroupFailure&)> handler) {
    failure_handler_ = std::move(handler);
  }
  /// Has `wake` called, on any thread, when the group fails, for a wait that would not notice at
  /// once. That holds for as long as the result is kept.
  [[nodiscard]] std::shared_ptr<void> wake_on_failure(std::function<void()> wake);
  /// Call before the last collective, after which a peer that leaves is not worth a log line.
  void expect_departures() { departing_ = true; }

 private:
  friend class WaitWatch;

  void record_failure(const GroupFailure& failure);
  void complete(detail::Operation& operation);

  Logger log_;
  int rank_;
  int num_nodes_ = 1;
  Roster roster_;
  std::vector<int> neighbours_;
  Group group_{*this};
  std::array<std::uint64_t, kLaneCount> entered_{};
  std::function<void(const GroupFailure&)> failure_handler_;

  std::mutex mutex_;
  std::condition_variable changed_;
  std::list<std::function<void()>> wakers_;
  std::optional<GroupFailure> failure_;
  std::atomic<bool> failed_ = false;
  std::atomic<bool> departing_ = false;
  std::atomic<Clock::rep> waited_ = 0;
  std::unique_ptr<Tree> tree_;
};

/// Gives a blocking wait its deadline. Rank 0 learns of the wait, and fails the group, naming
/// the rank at fault, if it is a deadlock or lasts too long.
class WaitWatch {
 public:
  static constexpr std::chrono::milliseconds kInterval{20};

  WaitWatch(ControlPlane& plane, OperationId id, std::string_view tag)
      : plane_(plane), id_(id), tag_(tag) {}

  /// Call every kInterval or so.
  void note_still_waiting();

 private:
  ControlPlane& plane_;
  OperationId id_;
  std::string_view tag_;
  std::optional<Clock::time_point> last_check_;
  Seconds waited_{0};
  bool reported_ = false;
  bool overdue_ = false;
};

}  // namespace limber
