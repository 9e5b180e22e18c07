#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "common/job_context.hpp"
#include "common/replica_time.hpp"
#include "limber/metrics/step_profiler.hpp"

namespace limber {

/// In seconds, by the host's clock or the GPU's.
struct MicroBatchTime {
  double whole = 0;  ///< Includes the others.
  double data = 0;
  double sync = 0;
  double update = 0;
};

void add_to_profile(StepProfiler& profiler, StepKind kind, std::int64_t local_bsz,
                    const MicroBatchTime& time);

/// What the host knows of a balanced loader's micro-batch.
struct ShareLabel {
  std::int64_t loader_id = 0;
  std::int64_t step = 0;
  Share share;
  std::int64_t number = 0;         ///< Among the share's micro-batches.
  std::optional<Split> profiled;   ///< The plan, if the step's time stands for it.
  std::optional<double> prefetch;  ///< The seconds for which it kept all prefetchers busy.
  double compute_waits = 0;        ///< In the trainer's own collectives.
  double update_waits = 0;
};

/// Sums a balanced loader's micro-batches into whole steps, for the balancer and for the profile.
class ShareTimer {
 public:
  explicit ShareTimer(const JobContext& job);

  /// A step that lacks any of its micro-batches is left out.
  void add(const ShareLabel& label, const MicroBatchTime& time);
  /// The latest steps since the last call.
  std::vector<ReplicaTime> take() { return std::exchange(latest_, {}); }

 private:
  struct Sum {
    std::int64_t micro_batches = 0;
    double compute = 0;
    double data = 0;
    double waits = 0;
    double prefetch = 0;
  };

  void profile_as_even(Split split, const MicroBatchTime& last);

  int rank_;
  int replicas_;
  StepProfiler profiler_;
  Sum sum_;
  std::vector<ReplicaTime> latest_;
};

}  // namespace limber
