#pragma once

#include <filesystem>
#include <optional>

#include "limber/base/internal/descriptor.hpp"

namespace limber {

/// An advisory lock that ends with the object or with its process, however that dies.
/// On a file system without locks, taking one succeeds and excludes nobody.
class FileLock {
 public:
  enum class Mode { kShared, kExclusive };
  enum class State { kFree, kHeld, kUnknown };

  /// Creates the file if need be. Nothing if a conflicting lock is held.
  static std::optional<FileLock> try_lock(const std::filesystem::path& path, Mode mode);

  /// Whether a lock that conflicts with `mode` is held. A missing file is free.
  static State probe(const std::filesystem::path& path, Mode mode);

 private:
  explicit FileLock(Descriptor file) : file_(std::move(file)) {}

  Descriptor file_;
};

}  // namespace limber
