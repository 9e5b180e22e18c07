#include "limber/base/internal/file_lock.hpp"

#include <fcntl.h>
#include <sys/file.h>

#include "limber/base/internal/check.hpp"
#include "limber/base/internal/keep_from_children.hpp"

namespace limber {
namespace {

FileLock::State lock(const Descriptor& file, FileLock::Mode mode) {
  keep_from_children(file.get());  // a fork would share the lock
  const int kind = mode == FileLock::Mode::kShared ? LOCK_SH : LOCK_EX;
  if (::flock(file.get(), kind | LOCK_NB) == 0) return FileLock::State::kFree;
  return errno == EWOULDBLOCK ? FileLock::State::kHeld : FileLock::State::kUnknown;
}

}  // namespace

// NFS grants an exclusive lock only to a descriptor that is open for writing.
std::optional<FileLock> FileLock::try_lock(const std::filesystem::path& path, Mode mode) {
  Descriptor file(::open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  if (!file) throw_system_error("create " + path.string());
  if (lock(file, mode) == State::kHeld) return std::nullopt;
  return FileLock(std::move(file));
}

FileLock::State FileLock::probe(const std::filesystem::path& path, Mode mode) {
  const int access = mode == Mode::kShared ? O_RDONLY : O_RDWR;
  const Descriptor file(::open(path.c_str(), access | O_CLOEXEC));
  if (!file) return errno == ENOENT || errno == ENOTDIR ? State::kFree : State::kUnknown;
  return lock(file, mode);
}

}  // namespace limber
