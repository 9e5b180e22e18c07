#pragma once

#include <functional>
#include <iosfwd>
#include <string>
#include <string_view>

#include "limber/runtime/job.hpp"

namespace limber {

/// One object of the trainer's, turned into bytes and back. Errors name it.
struct TrackedState {
  std::string name;
  std::function<void(std::ostream&)> save;
  std::function<void(std::istream&)> load;
  TrackOptions options;
  std::string rollback_copy;
  bool restored = false;

  /// Overwrites `bytes`, whose capacity is reused.
  void write(std::string& bytes) const;
  void read(std::string_view bytes) const;
};

}  // namespace limber
