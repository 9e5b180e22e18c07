#include "limber/base/internal/file_lock.hpp"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <array>
#include <fstream>
#include <sstream>

#include "limber/base/internal/boot_id.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/base/internal/fresh_look.hpp"
#include "limber/base/internal/keep_from_children.hpp"

namespace limber {
namespace {

FileLock::State lock(const Descriptor& file, FileLock::Mode mode) {
  keep_from_children(file.get());  // a fork would share the lock
  const int kind = mode == FileLock::Mode::kShared ? LOCK_SH : LOCK_EX;
  if (::flock(file.get(), kind | LOCK_NB) == 0) return FileLock::State::kFree;
  return errno == EWOULDBLOCK ? FileLock::State::kHeld : FileLock::State::kUnknown;
}

/// Empty if there is none. Lock holders are polled, and a machine may have thousands of mounts.
std::string recall_lock_server(const std::string& device) {
  thread_local std::array<char, 32> last_device{};
  thread_local std::array<char, 256> last_server{};
  if (device != last_device.data()) {
    std::ostringstream mounts;
    mounts << std::ifstream("/proc/self/mountinfo").rdbuf();
    last_device = {};
    last_server = {};
    device.copy(last_device.data(), last_device.size() - 1);
    lock_server_of(device, mounts.str())
        .value_or("")
        .copy(last_server.data(), last_server.size() - 1);
  }
  return last_server.data();
}

}  // namespace

// NFS grants an exclusive lock only to a descriptor that is open for writing.
std::optional<FileLock> FileLock::try_lock(const std::filesystem::path& path, Mode mode) {
  Descriptor file(open_afresh(path, O_RDWR | O_CREAT));
  if (!file) throw_system_error("create " + path.string());
  const State state = lock(file, mode);
  if (state == State::kHeld) return std::nullopt;
  return FileLock(std::move(file), state == State::kFree ? scope_at(path) : "no lock");
}

FileLock::State FileLock::probe(const std::filesystem::path& path, Mode mode) {
  Descriptor file = open_afresh(path, mode == Mode::kShared ? O_RDONLY : O_RDWR);
  if (!file && (errno == EACCES || errno == EROFS)) file = open_afresh(path, O_RDONLY);
  if (!file) return errno == ENOENT || errno == ENOTDIR ? State::kFree : State::kUnknown;
  return lock(file, mode);
}

std::string FileLock::scope_at(const std::filesystem::path& path) {
  struct statx about{};
  if (::statx(AT_FDCWD, path.c_str(), AT_STATX_DONT_SYNC, 0, &about) != 0) return boot_id();
  const std::string device = fmt::format("{}:{}", about.stx_dev_major, about.stx_dev_minor);
  const std::string server = about.stx_dev_major == 0 ? recall_lock_server(device) : "";
  return server.empty() ? fmt::format("{} {}", boot_id(), device) : "server " + server;
}

std::optional<std::string> lock_server_of(std::string_view device, const std::string& mounts) {
  std::istringstream lines(mounts);
  for (std::string line; std::getline(lines, line);) {
    std::string number;
    std::istringstream(line) >> number >> number >> number;
    const std::size_t dash = line.find(" - ");
    if (number != device || dash == std::string::npos) continue;
    std::string type;
    std::string source;
    std::string options;
    std::istringstream(line.substr(dash + 3)) >> type >> source >> options;
    // `nolock` shows as local_lock=all.
    const auto has = [&](const char* option) { return options.find(option) != std::string::npos; };
    if (!type.starts_with("nfs") || !(has(",local_lock=none") || has(",local_lock=posix"))) break;
    return source.substr(0, source.find(":/"));
  }
  return std::nullopt;
}

}  // namespace limber
