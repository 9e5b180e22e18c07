#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

#include "limber/base/internal/descriptor.hpp"

namespace limber {

/// An advisory lock that ends with the object or with its process, however that dies.
/// It may exclude nobody, or only this host, so a free lock proves nothing outside its scope.
class FileLock {
 public:
  enum class Mode { kShared, kExclusive };
  enum class State { kFree, kHeld, kUnknown };

  /// Creates the file if need be. Nothing if a conflicting lock is held.
  static std::optional<FileLock> try_lock(const std::filesystem::path& path, Mode mode);

  /// Whether a lock that conflicts with `mode` is held. A missing file is free.
  static State probe(const std::filesystem::path& path, Mode mode);

  /// One line, which is the same for two processes only if they see each other's locks on `path`.
  static std::string scope_at(const std::filesystem::path& path);
  /// This lock's. If the file system refused it, that is nobody else's.
  [[nodiscard]] const std::string& scope() const { return scope_; }

 private:
  FileLock(Descriptor file, std::string scope) : file_(std::move(file)), scope_(std::move(scope)) {}

  Descriptor file_;
  std::string scope_;
};

/// The NFS server that keeps the locks of a device, such as "0:52", by /proc/self/mountinfo's text.
std::optional<std::string> lock_server_of(std::string_view device, const std::string& mounts);

}  // namespace limber
