#pragma once

#include <compare>
#include <cstddef>
#include <cstdint>

namespace limber {

/// Operations are matched by their order within a lane; lanes are independent of each other.
enum class Lane : std::uint8_t {
  kCalls,      ///< Group's collectives.
  kVotes,      ///< The exit flag, and the decisions that travel with it.
  kGradients,  ///< The data plane, which is only watched here.
  kOnce,       ///< Whether a job.once succeeded.
};
inline constexpr std::size_t kLaneCount = 4;

struct OperationId {
  Lane lane = Lane::kCalls;
  std::uint64_t sequence = 0;  ///< From 1.

  friend auto operator<=>(const OperationId&, const OperationId&) = default;
};

}  // namespace limber
