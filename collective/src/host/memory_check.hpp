#pragma once

#include <cstddef>
#include <optional>
#include <string>

#include "limber/collective/internal/control_plane.hpp"

namespace limber {

/// Refuses gradients that a node has no room for. Linux would grant the mapping, and then kill
/// some process as its pages are touched.
class MemoryCheck {
 public:
  /// Collective. Throws a UsageError on every rank unless each node can hold `size` floats for
  /// each of its ranks.
  MemoryCheck(ControlPlane& plane, const std::string& tag, std::size_t size);

  /// The same for as much again. It is asked apart, since many jobs never accumulate.
  void require_room_to_accumulate() const;

 private:
  std::optional<std::string> accumulator_refusal_;
};

}  // namespace limber
