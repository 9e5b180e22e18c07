#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace limber {

/// What one checkpoint holds.
struct Snapshot {
  std::int64_t step = 0;
  int epoch = 0;
  std::map<std::string, std::string> states;  ///< Name to bytes. Any text is a valid name.

  friend bool operator==(const Snapshot&, const Snapshot&) = default;
};

}  // namespace limber
