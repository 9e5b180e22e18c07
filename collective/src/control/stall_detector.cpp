#include "stall_detector.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <vector>

#include "limber/collective/group.hpp"

namespace limber {

std::optional<GroupFailure> StallDetector::note(const Frame& waiting) {
  const Wait& wait = waits_[waiting.rank] = {
      waiting.id, waiting.tag, detail::from_bytes<decltype(Wait::entered)>(waiting.payload)};
  for (const auto& [rank, other] : waits_) {
    const bool agree = other.tag.starts_with(wait.tag) || wait.tag.starts_with(other.tag);
    if (other.id == wait.id ? !agree : !other.has_entered(wait.id) && !wait.has_entered(other.id)) {
      return mismatch(rank, other.tag, waiting.rank, wait.tag);
    }
  }
  return std::nullopt;
}

GroupFailure StallDetector::blame(const Frame& overdue, Seconds timeout) const {
  std::vector<int> missing;
  for (int rank = 0; rank < size_; ++rank) {
    const auto wait = waits_.find(rank);
    if (wait == waits_.end() || !wait->second.has_entered(overdue.id)) missing.push_back(rank);
  }
  if (missing.empty()) {
    return {GroupFailure::Kind::kPeerLost,
            fmt::format("every rank reached {}, but it did not complete within {} s", overdue.tag,
                        timeout.count())};
  }
  return {GroupFailure::Kind::kPeerLost,
          fmt::format("rank {} is alive but did not reach {} within {} s (timeout.collective)",
                      fmt::join(missing, ", rank "), overdue.tag, timeout.count())};
}

std::string reduction_tag(std::uint32_t buffer_id) {
  return fmt::format("{} (Gradients number {})", kReductionTag, buffer_id);
}

GroupFailure mismatch(int rank, std::string_view tag, int other_rank, std::string_view other_tag) {
  return {GroupFailure::Kind::kMismatch,
          fmt::format("ranks called different collectives: rank {} is in {}, but rank {} is in {}",
                      rank, tag, other_rank, other_tag)};
}

}  // namespace limber
