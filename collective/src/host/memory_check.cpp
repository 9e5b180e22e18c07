#include "memory_check.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "limber/base/error.hpp"
#include "limber/base/internal/free_memory.hpp"

namespace limber {
namespace {

constexpr double kMiB = 1 << 20;

}  // namespace

MemoryCheck::MemoryCheck(ControlPlane& plane, const std::string& tag, std::size_t size) {
  const double each = static_cast<double>(size * sizeof(float)) / kMiB;
  if (each < 1) return;  // not worth two collectives
  plane.barrier(tag);    // by now every rank has touched its earlier gradients
  const std::vector<std::string> free_bytes = plane.allgather(tag, std::to_string(free_memory()));
  const std::vector<int>& leaders = plane.roster().leaders;
  for (int rank = 0; rank < plane.size(); ++rank) {
    const auto ranks = std::ranges::count(leaders, leaders[rank]);
    const double needed = each * static_cast<double>(ranks);
    const double available = std::stod(free_bytes[rank]) / kMiB;
    if (2 * needed <= available) continue;
    const std::string sizes = fmt::format(
        "Gradients of {} elements need {:.0f} MiB on the node of rank {} ({} rank{} x {:.0f} MiB), "
        "and as much again to accumulate, but it has {:.0f} MiB free",
        size, needed, rank, ranks, ranks == 1 ? "" : "s", each, available);
    if (needed > available)
      throw UsageError(sizes + "; check the size, or give each rank more memory");
    accumulator_refusal_ = sizes +
                           "; give each rank more memory, or keep steps to one micro-batch with "
                           "max_local_batch_size unset and halve_steps = false";
  }
}

void MemoryCheck::require_room_to_accumulate() const {
  if (accumulator_refusal_) throw UsageError(*accumulator_refusal_);
}

}  // namespace limber
