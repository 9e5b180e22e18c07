#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

namespace limber {

/// What one checkpoint holds.
struct Snapshot {
  std::int64_t step = 0;
  int epoch = 0;
  std::map<std::string, std::string> states;  ///< Name to bytes. Any text is a valid name.
  /// Not loaded. The checkpoints of earlier steps are sound, since this one's gradient was finite.
  std::int64_t last_finite_step = 0;

  friend bool operator==(const Snapshot&, const Snapshot&) = default;
};

/// Part of a state that is written without being held whole.
struct StatePiece {
  std::string name;
  std::string bytes;
};

/// Gives further states of a snapshot, each in one or more pieces in a row, and then nothing.
using PieceSource = std::function<std::optional<StatePiece>()>;

}  // namespace limber
