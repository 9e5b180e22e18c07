#pragma once

#include <compare>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace limber {
namespace detail {
struct ModelState;
}

/// Where a job runs. There is at least one replica on every node.
struct Allocation {
  int num_nodes = 1;
  int num_replicas = 1;

  friend auto operator<=>(const Allocation&, const Allocation&) = default;
};

/// The parameters of Pollux's model (Qiao et al., OSDI 2021), in seconds but for `gamma`.
struct PolluxParameters {
  double alpha_c = 0;  ///< Compute time of any micro-batch.
  double beta_c = 0;   ///< Compute time per sample.
  double alpha_n = 0;  ///< Reduction time of two replicas on two nodes.
  double beta_n = 0;   ///< Its growth per further replica.
  double alpha_r = 0;  ///< Reduction time of two replicas on one node.
  double beta_r = 0;   ///< Its growth per further replica.
  double gamma = 1;    ///< Overlap of compute and reduction, from 1 (none) to 10.
};

/// In seconds.
struct TimeInterval {
  double low = 0;
  double high = 0;
};

enum class ModelKind {
  kDefault,  ///< Pollux's model, extended by the terms that docs/fitting.md lists.
  kPollux,   ///< The seven published parameters alone.
};

/// One term of a model, for people to read. Later versions may have more terms.
struct ModelTerm {
  std::string name;
  double value = 0;
  std::string unit;  ///< Empty for a plain number.
  std::string meaning;
};

/// The extremes among the rows that a model was fitted on. All are 0 if it was not fitted.
struct MeasuredRange {
  int max_nodes = 0;
  int max_replicas = 0;
  int max_replicas_per_node = 0;
  std::int64_t min_local_bsz = 0;
  std::int64_t max_local_bsz = 0;
};

/// Predicts step times, in seconds. Immutable, cheap to copy and safe to share between threads.
///
/// An impossible allocation or a local batch below 1 is a UsageError.
class ThroughputModel {
 public:
  /// Pollux's model with given parameters. Its intervals have no width. A negative or
  /// non-finite parameter, or no compute time at all, is a UsageError.
  explicit ThroughputModel(const PolluxParameters& parameters);

  /// A micro-batch that is computed but not reduced.
  [[nodiscard]] double accum_step_time(Allocation allocation, std::int64_t local_bsz) const;

  /// A micro-batch that is computed, reduced and applied.
  [[nodiscard]] double optim_step_time(Allocation allocation, std::int64_t local_bsz) const;

  /// Where a measurement of optim_step_time falls nine times in ten.
  [[nodiscard]] TimeInterval optim_step_interval(Allocation allocation,
                                                 std::int64_t local_bsz) const;

  /// Pollux's model of the same timings, for schedulers that read it.
  [[nodiscard]] const PolluxParameters& pollux() const;

  [[nodiscard]] ModelKind kind() const;
  [[nodiscard]] std::vector<ModelTerm> terms() const;
  [[nodiscard]] const MeasuredRange& measured() const;

 private:
  friend detail::ModelState;
  explicit ThroughputModel(std::shared_ptr<const detail::ModelState> state);

  std::shared_ptr<const detail::ModelState> state_;
};

/// A model as versioned JSON, from which decode_model restores every prediction exactly.
std::string encode_model(const ThroughputModel& model);

/// Throws a UsageError that names the field at fault, or the format if it is a newer one.
ThroughputModel decode_model(std::string_view json);

}  // namespace limber
