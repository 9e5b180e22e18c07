#include "nfs/stand_in.hpp"

#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <string>

namespace {

std::atomic<limber::test::NfsStandIn*> active = nullptr;

int fail_with(int code) {
  errno = code;
  return -1;
}

bool is_missed(const std::string& path) {
  const auto* const nfs = active.load();
  return nfs != nullptr && !nfs->missed.empty() &&
         (path + '/').starts_with(nfs->missed.string() + '/');
}

bool take_one(int& count) {
  if (count == 0) return false;
  --count;
  return true;
}

}  // namespace

limber::test::NfsStandIn::NfsStandIn() {
  active = this;
}

limber::test::NfsStandIn::~NfsStandIn() {
  active = nullptr;
}

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): the linker's names
extern "C" {

int __real_flock(int file, int operation);
int __real_open(const char* path, int flags, mode_t mode);
int __real_posix_fadvise(int file, off_t offset, off_t size, int advice);
ssize_t __real_read(int file, void* buffer, size_t size);
int __real_rename(const char* from, const char* to);
int __real_statfs(const char* path, struct statfs* about);
int __real_statx(int at, const char* path, int flags, unsigned mask, struct statx* about);
int __real_unlink(const char* path);

int __wrap_flock(int file, int operation) {
  const auto* const nfs = active.load();
  return nfs != nullptr && nfs->grants_every_lock ? 0 : __real_flock(file, operation);
}

int __wrap_open(const char* path, int flags, mode_t mode) {
  auto* const nfs = active.load();
  if (is_missed(path)) return fail_with(ENOENT);
  const bool stale = nfs != nullptr && (flags & O_DIRECTORY) == 0 && take_one(nfs->stale_opens);
  return stale ? fail_with(ESTALE) : __real_open(path, flags, mode);
}

int __wrap_posix_fadvise(int file, off_t offset, off_t size, int advice) {
  auto* const nfs = active.load();
  std::error_code none;
  if (nfs != nullptr && !nfs->missed.empty() &&
      equivalent(nfs->missed.parent_path(), "/proc/self/fd/" + std::to_string(file), none)) {
    nfs->missed.clear();
  }
  return __real_posix_fadvise(file, offset, size, advice);
}

ssize_t __wrap_read(int file, void* buffer, size_t size) {
  auto* const nfs = active.load();
  const bool stale = nfs != nullptr && take_one(nfs->stale_reads);
  return stale ? fail_with(ESTALE) : __real_read(file, buffer, size);
}

int __wrap_rename(const char* from, const char* to) {
  const auto* const nfs = active.load();
  if (nfs != nullptr && nfs->rename_is_repeated) __real_rename(from, to);
  return __real_rename(from, to);
}

int __wrap_statfs(const char* path, struct statfs* about) {
  const int result = __real_statfs(path, about);
  if (active != nullptr) about->f_type = NFS_SUPER_MAGIC;
  return result;
}

int __wrap_statx(int at, const char* path, int flags, unsigned mask, struct statx* about) {
  if (is_missed(path)) return fail_with(ENOENT);
  const int result = __real_statx(at, path, flags, mask, about);
  auto* const nfs = active.load();
  if (nfs == nullptr) return result;
  about->stx_dev_major = 0;
  about->stx_dev_minor = (1U << 20) + ::getpid();  // beyond those of real mounts
  if ((flags & AT_STATX_FORCE_SYNC) != 0 && !nfs->missed.empty() && !nfs->missed_within_a_tick &&
      nfs->missed.parent_path() == path) {
    nfs->missed.clear();
  }
  return result;
}

int __wrap_unlink(const char* path) {
  const auto* const nfs = active.load();
  return nfs != nullptr && nfs->deletes_nothing ? fail_with(EBUSY) : __real_unlink(path);
}
}
// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
