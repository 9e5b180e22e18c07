#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/batch_sums.hpp"
#include "common/replica_time.hpp"
#include "common/step_layout.hpp"
#include "limber/collective/internal/control_plane.hpp"

namespace limber {

/// What a rank wants of the others, and, combined, what the job does next.
struct Vote {
  struct Fields {
    std::int64_t checkpoint_step = -1;  ///< The latest step at which a checkpoint was asked for.
    std::int64_t loader_id = 0;  ///< Whose batch changes to `split` and `shares`; 0 for none.
    Split split;
    double step_seconds = 0;
    double latency_seconds = 0;
    std::int32_t stop = 0;
    std::int32_t signalled = 0;  ///< How many ranks have been told to stop.
    std::int32_t joiners = 0;    ///< How many processes wait at rank 0.
    std::int32_t leave = 0;      ///< The exit code, if rank 0 ends the group in an evaluation.
    std::int32_t compare = 0;    ///< Rank 0 wants the tracked states compared.
    std::int32_t in_loop = 0;    ///< Some rank has not reached the end of its loop.
  };

  Fields fields;
  std::string finish_reason;  ///< Empty unless a rank asks to finish.
  std::string profile;        ///< Rank 0's, now and then.
  Shares shares;
  std::vector<ReplicaTime> times;  ///< Of balanced loaders' steps, from every rank.
  BatchSums scalars;
};

/// The exit flag's asynchronous allreduce. Every rank reads the same votes in the same order, and
/// while training, at the same steps.
class VotePoller {
 public:
  struct Voter {
    virtual Vote cast() = 0;
    /// May throw, to stop the job.
    virtual void obey(const Vote& result) = 0;
    virtual ~Voter() = default;
  };

  VotePoller(ControlPlane& plane, Voter& voter) : plane_(plane), voter_(voter) {}

  /// Between optimizer steps. Once in a stride, reads the vote that was started a stride ago and
  /// starts the next. If all ranks pass `hurry`, they wait for a fresh vote instead.
  void poll_in_step(std::int64_t step, bool hurry);

  /// For loops in which ranks keep their own pace. Never waits.
  void poll_freely();

  /// Reads votes until every rank is here, so that all have obeyed the same ones.
  void settle();

 private:
  void start(bool in_loop);
  Vote read();

  ControlPlane& plane_;
  Voter& voter_;
  std::shared_ptr<const detail::Operation> pending_;
  bool in_step_ = false;  // the pending vote was started by all ranks at started_step_
  std::int64_t started_step_ = 0;
  std::int64_t stride_ = 1;
  double step_seconds_ = 0;
  double latency_seconds_ = 0;
};

}  // namespace limber
