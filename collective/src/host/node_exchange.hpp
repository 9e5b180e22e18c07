#pragma once

#include <atomic>
#include <cstdint>
#include <span>

#include "limber/collective/internal/reducer.hpp"
#include "shared_memory.hpp"
#include "weighted_sum.hpp"

namespace limber {

/// What a rank brings to a reduction, beside its gradient.
struct Offering {
  double weight = 0;
  double scatter = 0;
  std::int32_t parts = 0;
  std::uint32_t buffer_id = 0;
  std::uint32_t flags = 0;
};

/// The shared memory in which a domain's ranks meet and leave notes for each other.
class NodeExchange {
 public:
  /// Written by one rank. Each field is read only between the meeting after its write and the next.
  struct alignas(128) Slot {
    std::atomic<std::uint32_t> meetings;
    std::atomic<std::int32_t> cpu;
    Offering share;
    Norms norms;
    Reduction outcome;  ///< Of the slice that its rail averaged with the other domains.
  };

  /// Collective.
  NodeExchange(ControlPlane& plane, MemoryDomain& domain);

  [[nodiscard]] std::span<Slot> slots() const { return slots_; }
  [[nodiscard]] Slot& own() const { return slots_[index_]; }

  /// A barrier among the domain's ranks. Throws if the group fails first.
  void meet(OperationId operation);

 private:
  struct alignas(128) Bell {
    std::atomic<std::uint32_t> sleepers;
    std::atomic<std::uint32_t> rings;
  };

  [[nodiscard]] bool has_arrived(const Slot& slot) const;
  [[nodiscard]] bool all_arrived() const;
  [[nodiscard]] bool spin() const;
  void sleep(OperationId operation);
  void ring() const;

  ControlPlane& plane_;
  int index_;
  bool may_spin_;
  Mapping memory_;
  Bell* bell_;
  std::span<Slot> slots_;
  std::uint32_t meetings_ = 0;
  std::shared_ptr<void> woken_ = plane_.wake_on_failure([this] { ring(); });
};

}  // namespace limber
