#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace limber {

class WritableFile {
 public:
  virtual ~WritableFile() = default;
  virtual void append(std::string_view bytes) = 0;
  /// Makes the contents durable, though not the name, and closes the file. Never retry it.
  virtual void sync_and_close() = 0;
};

class ReadableFile {
 public:
  virtual ~ReadableFile() = default;
  [[nodiscard]] virtual std::uint64_t size() const = 0;
  /// Fills `buffer` with the next bytes. Too few is an Error.
  virtual void read(std::span<char> buffer) = 0;
};

/// The operations that durable storage is built from, so that tests can fail or crash each one.
/// A failure is an Error that names the path. Safe to call from any thread.
class FileSystem {
 public:
  using Path = std::filesystem::path;

  /// The operating system's files, as other hosts have left them.
  static FileSystem& real();

  virtual ~FileSystem() = default;

  /// Creates a file that does not exist yet.
  virtual std::unique_ptr<WritableFile> create(const Path& path) = 0;
  /// Opens a regular file.
  virtual std::unique_ptr<ReadableFile> open(const Path& path) = 0;
  /// Does nothing if it exists. Never creates the parent.
  virtual void create_directory(const Path& path) = 0;
  /// Makes the directory's entries durable.
  virtual void sync_directory(const Path& path) = 0;
  /// Atomic. False, with nothing changed, if `to` is a directory that has entries.
  [[nodiscard]] virtual bool rename(const Path& from, const Path& to) = 0;
  /// Removes what it can of a file or tree, and reports no failure.
  virtual void discard(const Path& path) = 0;
  /// The names in a directory; none if it does not exist.
  virtual std::vector<std::string> list(const Path& path) = 0;
  virtual bool exists(const Path& path) = 0;

  /// Creates a directory and its missing parents, durably.
  void create_directories(const Path& path);
};

}  // namespace limber
