#pragma once

#include <cstdint>
#include <memory>

namespace limber {

/// Where a job runs. There is at least one replica on every node.
struct Allocation {
  int num_nodes = 1;
  int num_replicas = 1;
};

/// The parameters of Pollux's model (Qiao et al., OSDI 2021), in seconds but for `gamma`.
struct PolluxParameters {
  double alpha_c = 0.01;   ///< Compute time of any micro-batch.
  double beta_c = 0.0001;  ///< Compute time per sample.
  double alpha_n = 0;      ///< Reduction time of two replicas on two nodes.
  double beta_n = 0;       ///< Its growth per further replica.
  double alpha_r = 0;      ///< Reduction time of two replicas on one node.
  double beta_r = 0;       ///< Its growth per further replica.
  double gamma = 1;        ///< Overlap of compute and reduction, from 1 (none) to 10.
};

struct Interval {
  double low = 0;
  double high = 0;
};

/// Predicts step times, in seconds. Immutable, cheap to copy and safe to share between threads.
///
/// An impossible allocation or a local batch below 1 is a UsageError.
class ThroughputModel {
 public:
  /// Pollux's model with given parameters. Its intervals have no width.
  explicit ThroughputModel(const PolluxParameters& parameters);

  /// A micro-batch that is computed but not reduced.
  [[nodiscard]] double accum_step_time(Allocation allocation, std::int64_t local_bsz) const;

  /// A micro-batch that is computed, reduced and applied.
  [[nodiscard]] double optim_step_time(Allocation allocation, std::int64_t local_bsz) const;

  /// Where a measurement of optim_step_time falls nine times in ten.
  [[nodiscard]] Interval optim_step_interval(Allocation allocation, std::int64_t local_bsz) const;

  /// Pollux's model of the same timings, for schedulers that read it.
  [[nodiscard]] const PolluxParameters& pollux() const;

  /// The hidden implementation, which only the library can make or read.
  struct State;
  explicit ThroughputModel(State state);
  [[nodiscard]] const State& state() const { return *state_; }

 private:
  std::shared_ptr<const State> state_;
};

}  // namespace limber
