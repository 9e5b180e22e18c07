#pragma once

#include <memory>
#include <string>
#include <vector>

#include "limber/checkpoint/internal/snapshot.hpp"

namespace limber {

/// How far a state has come.
struct Standing {
  std::vector<std::int64_t> order;  ///< The greater is further on.
  std::string name;                 ///< Equal only for states that may replace each other.
};

/// A checkpoint in memory, which a process takes from one group to the next.
struct HeldState {
  /// Completes a snapshot from the job's record in `states`.
  static HeldState of(std::shared_ptr<Snapshot> states);

  std::shared_ptr<Snapshot> snapshot;  ///< Null for none.
  Standing standing;
};

}  // namespace limber
