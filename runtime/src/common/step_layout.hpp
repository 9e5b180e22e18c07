#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

namespace limber {

constexpr std::int64_t divide_up(std::int64_t dividend, std::int64_t divisor) {
  return dividend / divisor + (dividend % divisor != 0 ? 1 : 0);
}

struct Range {
  std::int64_t offset = 0;
  std::int64_t size = 0;
};

/// Part `index` of `total` items cut into `parts`, the larger ones first: 64 in 3 is 22, 21, 21.
constexpr Range even_share(std::int64_t total, std::int64_t parts, std::int64_t index) {
  const std::int64_t base = total / parts;
  const std::int64_t larger = total % parts;
  return {index * base + std::min(index, larger), base + (index < larger ? 1 : 0)};
}

/// A global batch, and the micro-batches that each replica takes it in.
struct Split {
  std::int64_t batch_size = 0;
  std::int64_t micro_batches = 1;

  [[nodiscard]] constexpr std::int64_t local_bsz(int replicas) const {
    return divide_up(batch_size, replicas * micro_batches);
  }
  friend bool operator==(const Split&, const Split&) = default;
};

/// With as few micro-batches as the cap allows.
constexpr Split split_under(std::int64_t batch_size, int replicas,
                            std::optional<std::int64_t> cap) {
  return {batch_size, cap ? divide_up(divide_up(batch_size, replicas), *cap) : 1};
}

/// One replica's part of a global batch.
struct Share {
  std::int64_t samples = 0;
  std::int64_t micro_batches = 1;

  [[nodiscard]] constexpr std::int64_t local_bsz() const {
    return divide_up(samples, micro_batches);
  }
  friend bool operator==(const Share&, const Share&) = default;
};

/// In rank order.
using Shares = std::vector<Share>;

/// How the steps of a loader are cut up.
struct Plan {
  Split split;
  Shares shares;  ///< Empty for even ones. Otherwise they replace the split's micro-batches.
};

/// One optimizer step's samples, as this rank takes them.
struct StepLayout {
  struct MicroBatch {
    Range range;  ///< Within the step.
    bool padding = false;
    std::int64_t index = 0;  ///< Differs among the micro-batches of all ranks.
  };

  /// What this rank needs of uneven shares, which are never padded.
  struct Uneven {
    std::int64_t offset = 0;
    Share own;
    std::int64_t pieces = 0;
    std::int64_t largest_local_bsz = 0;
  };

  Split split;
  int rank = 0;
  int replicas = 1;
  bool typical = false;  ///< Neither short, padded nor halved, so its time stands for the plan's.
  std::optional<Uneven> uneven;
  bool halved = false;  ///< To measure the gradient noise.

  /// Empty ones leave it even.
  constexpr void take_shares(const Shares& shares) {
    if (shares.empty()) return;
    uneven = {.own = shares[rank]};
    for (int each = 0; each < replicas; ++each) {
      if (each < rank) uneven->offset += shares[each].samples;
      uneven->pieces += shares[each].micro_batches;
      uneven->largest_local_bsz = std::max(uneven->largest_local_bsz, shares[each].local_bsz());
    }
  }

  /// This rank's, with any padding.
  [[nodiscard]] constexpr Share share() const {
    if (uneven) return uneven->own;
    return {std::max(even_share(split.batch_size, replicas, rank).size, split.micro_batches),
            split.micro_batches};
  }
  [[nodiscard]] constexpr std::int64_t micro_batches() const {
    return uneven ? uneven->own.micro_batches : split.micro_batches;
  }
  /// The micro-batches of all ranks.
  [[nodiscard]] constexpr std::int64_t pieces() const {
    return uneven ? uneven->pieces : replicas * split.micro_batches;
  }
  /// Of any rank's micro-batches.
  [[nodiscard]] constexpr std::int64_t largest_local_bsz() const {
    return uneven ? uneven->largest_local_bsz : split.local_bsz(replicas);
  }

  [[nodiscard]] constexpr MicroBatch micro_batch(std::int64_t number) const {
    const std::int64_t index = number * replicas + rank;
    if (uneven) {
      const Range part = even_share(uneven->own.samples, uneven->own.micro_batches, number);
      return {{uneven->offset + part.offset, part.size}, false, index};
    }
    const Range range = even_share(split.batch_size, replicas * split.micro_batches, index);
    return range.size > 0 ? MicroBatch{range, false, index} : MicroBatch{{0, 1}, true, index};
  }
};

}  // namespace limber
