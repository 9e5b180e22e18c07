#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "common/step_layout.hpp"

namespace limber {

/// What a share costs one replica.
struct ReplicaCost {
  double per_sample = 1;  ///< Seconds.
  double overhead = 0;    ///< A micro-batch's fixed cost, in samples.
  double update = 0;      ///< Seconds a step.

  /// In samples.
  [[nodiscard]] double work(Share share) const {
    return static_cast<double>(share.samples) + overhead * static_cast<double>(share.micro_batches);
  }
  [[nodiscard]] double seconds(Share share) const { return update + per_sample * work(share); }
};

/// That of the replica which ends last.
double longest_time(std::span<const ReplicaCost> costs, const Shares& shares);

Shares even_shares(Split split, int replicas);

/// The fewest samples that a replica is left with; 0 if even shares are padded.
std::int64_t least_share(Split split, int replicas);

/// The shares of an unpadded split whose longest time is the shortest. Each replica accumulates
/// only as much as its own share needs.
Shares fastest_shares(std::span<const ReplicaCost> costs, Split split,
                      std::optional<std::int64_t> cap);

/// The plan's uneven shares in proportion for a short step, with no larger micro-batches. Empty if
/// the samples are too few to share unevenly.
Shares shortened_shares(const Plan& plan, std::int64_t samples);

}  // namespace limber
