#pragma once

#include <filesystem>
#include <memory>
#include <string_view>

#include "limber/base/internal/descriptor.hpp"

namespace limber {

/// Throws a UsageError, which names `field` and the directory to give instead, if `path` is a
/// checkpoint, a folder of them, or lies in a job's checkpoints/.
void require_outside_checkpoints(std::string_view field, const std::filesystem::path& path);

/// A job directory that is found again if it is moved while in use. Safe to call from any thread.
class JobDirectory {
 public:
  /// One that does not exist yet is known by its path alone.
  explicit JobDirectory(const std::filesystem::path& path);

  /// The absolute path that it was opened by.
  [[nodiscard]] const std::filesystem::path& given_path() const { return given_path_; }

  /// Where it is now. Throws an Error if it is gone.
  [[nodiscard]] std::filesystem::path locate() const;

  [[nodiscard]] bool in_place() const;
  /// Throws an Error that says how to go on, if it has been moved or is gone.
  void require_in_place() const;

 private:
  /// Empty if it is gone.
  [[nodiscard]] std::filesystem::path find() const;

  std::filesystem::path given_path_;
  std::shared_ptr<const Descriptor> handle_;
};

}  // namespace limber
