#include "limber/base/internal/fresh_look.hpp"

#include <dirent.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/stat.h>
#include <sys/vfs.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <optional>
#include <tuple>

#include "limber/base/internal/time.hpp"

namespace limber {
namespace {

using Path = std::filesystem::path;

/// How long a folder that another host has moved may still be found on its old path.
constexpr Seconds kAncestorsLifetime{1};

struct FolderMemory {
  std::tuple<std::uint32_t, std::uint64_t> identity;
  bool on_nfs = false;
  Clock::time_point ancestors_expire;
  std::tuple<std::int64_t, std::uint32_t> change_time;
  Clock::time_point tick_ends;  ///< By when the server's clock has left `change_time` behind.
  bool listed_since = false;
};

/// Asks the server, and so makes the client drop the names that it knows in a changed folder.
std::optional<struct statx> examine(const Path& folder) {
  struct statx about{};
  if (::statx(AT_FDCWD, folder.c_str(), AT_STATX_FORCE_SYNC, STATX_INO | STATX_CTIME, &about) != 0)
    return std::nullopt;
  return about;
}

/// Null unless the folder is on NFS. Forgetting one only costs a few requests.
FolderMemory* recall(const Path& folder, const struct statx& about) {
  if (about.stx_dev_major != 0) return nullptr;  // a disk
  thread_local std::array<FolderMemory, 61> memories;
  FolderMemory& memory = memories.at((about.stx_ino + about.stx_dev_minor) % memories.size());
  const std::tuple<std::uint32_t, std::uint64_t> identity(about.stx_dev_minor, about.stx_ino);
  if (memory.identity != identity) {
    struct statfs system{};
    if (::statfs(folder.c_str(), &system) != 0) return nullptr;
    memory = {.identity = identity, .on_nfs = system.f_type == NFS_SUPER_MAGIC};
  }
  return memory.on_nfs ? &memory : nullptr;
}

/// Replaces the cached listing, and with it the cached meaning of its first few hundred names.
void list_again(const Path& folder) {
  const Descriptor handle(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC, 0));
  if (!handle) return;
  ::posix_fadvise(handle.get(), 0, 0, POSIX_FADV_DONTNEED);
  std::array<char, 32768> entries{};
  off_t position = 0;
  ::getdirentries(handle.get(), entries.data(), entries.size(), &position);
}

// NFSv3 knows a changed folder only by its time, so a second change within one tick of the server's
// clock would stay hidden for good. A listing is trusted only if it was made after that tick.
void outwait_tick(const Path& folder, const statx_timestamp& changed, FolderMemory& memory) {
  const std::tuple<std::int64_t, std::uint32_t> change_time(changed.tv_sec, changed.tv_nsec);
  if (std::exchange(memory.change_time, change_time) != change_time) {
    memory.tick_ends = deadline_after(Seconds(changed.tv_nsec == 0 ? 2 : 0.02));
    memory.listed_since = false;
  }
  if (memory.listed_since) return;
  memory.listed_since = Clock::now() > memory.tick_ends;
  list_again(folder);
}

}  // namespace

bool refresh_folder(const Path& folder) {  // NOLINT(misc-no-recursion)
  std::optional<struct statx> about = examine(folder);
  if (!about && (errno == ENOENT || errno == ESTALE) && folder != "." && refresh_name(folder)) {
    about = examine(folder);
    if (!about) return true;
  }
  FolderMemory* memory = about ? recall(folder, *about) : nullptr;
  if (!about || memory == nullptr) return false;
  if (Clock::now() > memory->ancestors_expire) {
    memory->ancestors_expire = deadline_after(kAncestorsLifetime);
    Path ancestor;
    for (const Path& name : folder) about = examine(ancestor /= name);
    memory = about ? recall(folder, *about) : nullptr;
  }
  if (about && memory != nullptr) outwait_tick(folder, about->stx_ctime, *memory);
  return true;
}

bool refresh_name(const Path& path) {  // NOLINT(misc-no-recursion)
  if (!path.has_relative_path()) return false;
  return refresh_folder(path.has_parent_path() ? path.parent_path() : ".");
}

Descriptor open_afresh(const Path& path, int flags, mode_t mode) {
  for (int attempt = 1;; ++attempt) {
    refresh_name(path);
    Descriptor file(::open(path.c_str(), flags | O_CLOEXEC, mode));
    if (file || errno != ESTALE || attempt == kMaxStaleAttempts) return file;
  }
}

bool is_folder(const Path& path) {
  refresh_name(path);
  std::error_code unreachable;
  return std::filesystem::is_directory(path, unreachable);
}

int rename_afresh(const Path& from, const Path& to) {
  struct stat before{};
  const bool on_nfs = refresh_name(from);
  const bool checkable = on_nfs && ::lstat(from.c_str(), &before) == 0;
  if (on_nfs) refresh_name(to);
  if (::rename(from.c_str(), to.c_str()) == 0) return 0;
  const int code = errno;
  struct stat after{};
  const bool happened = checkable && refresh_name(to) && ::lstat(to.c_str(), &after) == 0 &&
                        after.st_ino == before.st_ino;
  return happened ? 0 : code;
}

}  // namespace limber
