#pragma once

#include <optional>
#include <thread>

#include "layout.hpp"
#include "limber/base/internal/file_lock.hpp"
#include "limber/base/internal/time.hpp"

// What stands in for a lock outside its scope, as between hosts that mount NFS with `nolock`.
namespace limber::checkpoint {

/// A file that names its lock's scope, changes while its process lives, and goes with the object.
/// It does what the disk allows, and throws nothing.
class Presence {
 public:
  Presence(const Path& folder, const FileLock& lock);
  Presence(const Presence&) = delete;
  Presence& operator=(const Presence&) = delete;
  ~Presence();

  /// The folder has been renamed.
  void follow(const Path& folder) { path_ = folder / path_.filename(); }

  void beat();
  /// Until the result is destroyed.
  [[nodiscard]] std::jthread keep_beating();

 private:
  Path path_;
  std::uint64_t beats_ = 0;
};

class PresenceWatch {
 public:
  explicit PresenceWatch(Path folder) : folder_(std::move(folder)) {}

  /// Whether any process that has the lock lives, given what a probe of it has just shown. Nothing
  /// while that is in doubt, which a beat or a second without one ends.
  std::optional<bool> anyone(FileLock::State lock);

 private:
  Path folder_;
  std::string beats_;
  Clock::time_point changed_;
  bool has_changed_ = false;
};

}  // namespace limber::checkpoint
