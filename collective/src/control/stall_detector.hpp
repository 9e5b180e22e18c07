#pragma once

#include <array>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "link/frame.hpp"

namespace limber {

/// Rank 0's view of who waits for what, built from the kWaiting frames of slow waits.
class StallDetector {
 public:
  explicit StallDetector(int size) : size_(size) {}

  /// Finds two ranks that each wait for an operation which the other has not entered, or takes for
  /// something else. The reports may be of any age: neither rank can have moved on without the
  /// other.
  std::optional<GroupFailure> note(const Frame& waiting);

  /// Names the ranks that have not reached the overdue operation.
  [[nodiscard]] GroupFailure blame(const Frame& overdue, Seconds timeout) const;

 private:
  struct Wait {
    OperationId id;
    std::string tag;
    std::array<std::uint64_t, kLaneCount> entered{};

    [[nodiscard]] bool has_entered(OperationId other) const {
      return entered.at(static_cast<std::size_t>(other.lane)) >= other.sequence;
    }
  };

  int size_;
  std::map<int, Wait> waits_;
};

inline constexpr std::string_view kReductionTag = "step.reduce";

/// Begins with kReductionTag, and so agrees with the tag of a wait that does not know the buffer.
std::string reduction_tag(std::uint32_t buffer_id);

GroupFailure mismatch(int rank, std::string_view tag, int other_rank, std::string_view other_tag);

}  // namespace limber
