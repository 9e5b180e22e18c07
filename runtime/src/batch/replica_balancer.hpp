#pragma once

#include <deque>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "batch/shares.hpp"
#include "common/replica_time.hpp"

namespace limber {

/// What a group's loaders have learnt, for the next one to start from.
struct KnownSpeeds {
  std::vector<ReplicaCost> costs;  ///< Behind the last move, if any.
  std::size_t steps_observed = 0;
};

struct Rebalancing {
  Shares shares;  ///< Empty for even ones.
  double predicted_gain = 0;
};

/// Rank 0's part in balancing a loader's shares. It fits each replica's cost to the latest steps,
/// replays those steps with the shares that the costs favour, and moves if they would clearly have
/// been shorter. It reads no clock, so tests bring their own times.
class ReplicaBalancer {
 public:
  /// `known` is kept up to date.
  ReplicaBalancer(int replicas, std::optional<std::int64_t> cap, KnownSpeeds& known);

  /// For a split that has not been timed. Empty for even shares.
  [[nodiscard]] Shares shares_for(Split split) const;

  /// The plan of all steps after `steps_done`.
  void begin(const Plan& plan, std::int64_t steps_done);
  /// One step's times in rank order. Steps may be left out, and may come late.
  void observe(std::span<const ReplicaTime> times);
  /// A move that is ready, once. None follows until the next begin().
  std::optional<Rebalancing> take_move() { return std::exchange(move_, std::nullopt); }
  /// Whether the shares have been judged, and are not about to change.
  [[nodiscard]] bool settled() const;

 private:
  // A replica's medians over some steps.
  struct Typical {
    Share share;
    double compute = 0;
  };

  // The move that led to the present shares, until the next.
  struct Trial {
    Shares left;
    std::vector<ReplicaCost> costs_left;
    double promised_gain = 0;
    double evidence = 0;  // the steps that it would have saved in its window
    double gains = 0;     // summed over the steps since
  };

  template <class Measure>
  [[nodiscard]] double median(std::size_t window, int rank, const Measure& measure) const;
  [[nodiscard]] std::vector<Typical> summarize(std::size_t window) const;
  [[nodiscard]] std::vector<ReplicaCost> fit(std::size_t window) const;
  [[nodiscard]] double gain(std::span<const ReplicaTime> times, const Shares& from,
                            const Shares& to) const;
  [[nodiscard]] double sure_gain(std::size_t window, const Shares& from, const Shares& to) const;
  [[nodiscard]] std::optional<std::int64_t> cap_for(Split split) const;
  [[nodiscard]] bool trial_failed() const;
  void learn_overheads();
  void consider(std::size_t window);
  void move_to(const Shares& shares, std::vector<ReplicaCost> costs, double predicted_gain);

  int replicas_;
  std::optional<std::int64_t> cap_;
  KnownSpeeds& known_;
  std::vector<ReplicaCost> costs_;  // behind this loader's shares
  std::vector<double> overheads_;   // the latest estimates

  Split split_;
  Shares shares_;  // spelt out, also if they are even
  std::int64_t began_after_ = 0;
  std::deque<std::vector<ReplicaTime>> steps_;  // under this plan, the latest first
  std::size_t observed_ = 0;                    // under this plan
  std::vector<Typical> before_;                 // under the last one
  std::optional<Trial> trial_;
  double patience_ = 0;  // the evidence that new shares need, short of the longest window
  bool moving_ = false;
  std::optional<Rebalancing> move_;
};

}  // namespace limber
