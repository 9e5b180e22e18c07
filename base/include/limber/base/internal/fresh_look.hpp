#pragma once

#include <sys/types.h>

#include <cerrno>
#include <filesystem>

#include "limber/base/internal/descriptor.hpp"
#include "limber/base/internal/system_error.hpp"

// An NFS client remembers for up to a minute what a name meant, or that it was missing. These calls
// make it ask the server. FileSystem, FileLock and files.hpp use them, so that what one host has
// done, the next look from any other sees. On a local disk each costs one system call more.
namespace limber {

/// Before using the names in `folder`. Returns whether it is on NFS.
bool refresh_folder(const std::filesystem::path& folder);

/// Before using `path`. Returns whether it is on NFS.
bool refresh_name(const std::filesystem::path& path);

/// Like open(2) with O_CLOEXEC, errno included.
Descriptor open_afresh(const std::filesystem::path& path, int flags, mode_t mode = 0666);

/// False also if it cannot be reached.
bool is_folder(const std::filesystem::path& path);

/// Like rename(2), but returns the error, or 0. It sees through the error with which a restarted
/// server answers a repeated request.
int rename_afresh(const std::filesystem::path& from, const std::filesystem::path& to);

/// ESTALE means that another host has just replaced or removed the file: start again by its name.
inline constexpr int kMaxStaleAttempts = 20;

template <class Read>
auto retry_while_stale(const Read& read) {
  for (int attempt = 1;; ++attempt) {
    try {
      return read();
    } catch (const SystemError& error) {
      if (error.code() != ESTALE || attempt == kMaxStaleAttempts) throw;
    }
  }
}

}  // namespace limber
