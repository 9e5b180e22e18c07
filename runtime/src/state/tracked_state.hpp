#pragma once

#include <functional>
#include <iosfwd>
#include <string>
#include <string_view>

#include "limber/runtime/job.hpp"

namespace limber {

/// Up to this, copies of the states cost too little time and memory to be worth sparing.
inline constexpr std::size_t kSmallStateBytes = std::size_t{4} << 20;

/// One object of the trainer's, turned into bytes and back. Errors name it.
struct TrackedState {
  std::string name;
  std::function<void(std::ostream&)> save;
  std::function<void(std::istream&)> load;
  TrackOptions options;
  std::string rollback_copy;
  bool restored = false;
  mutable std::size_t size = 0;  ///< When it was last turned into bytes.

  /// Overwrites `bytes`, whose capacity is reused.
  void write(std::string& bytes) const;
  /// The same, unless that needs more than `room` bytes, or fails. Then `bytes` is freed.
  [[nodiscard]] bool write_within(std::string& bytes, std::size_t room) const;
  /// Without a copy. `sink` is called at least once.
  void stream(const std::function<void(std::string_view)>& sink) const;
  /// 0 if it cannot be saved, which only a save has to report.
  [[nodiscard]] std::uint64_t hash() const;
  [[nodiscard]] bool equals(std::string_view bytes) const;
  std::size_t measure() const;

  void read(std::string_view bytes) const;
};

}  // namespace limber
