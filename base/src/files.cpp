#include "limber/base/internal/files.hpp"

#include <fcntl.h>

#include <array>
#include <random>

#include "limber/base/internal/check.hpp"
#include "limber/base/internal/fresh_look.hpp"

namespace limber {
namespace {

void write_new_file(const std::string& path, std::string_view contents, ReplaceOptions options) {
  Descriptor file(open_afresh(path, O_WRONLY | O_CREAT | O_EXCL, options.owner_only ? 0600 : 0666));
  if (!file) throw_system_error("create " + path);
  while (!contents.empty()) {
    const ssize_t written = ::write(file.get(), contents.data(), contents.size());
    if (written < 0 && errno != EINTR) throw_system_error("write " + path);
    if (written > 0) contents.remove_prefix(written);
  }
  if (options.durable && ::fsync(file.get()) != 0) throw_system_error("sync " + path);
  if (::close(file.release()) != 0) throw_system_error("close " + path);
}

std::optional<std::string> read_once(const std::filesystem::path& path, std::size_t max_bytes) {
  const bool on_nfs = refresh_name(path);
  const Descriptor file(::open(path.c_str(), O_RDONLY | O_CLOEXEC, 0));
  if (!file && errno == ENOENT) return std::nullopt;
  if (!file) throw_system_error("open " + path.string());
  // NFSv3 misses an overwrite within one tick of the server's clock.
  if (on_nfs) ::posix_fadvise(file.get(), 0, 0, POSIX_FADV_DONTNEED);
  std::string contents;
  std::array<char, 16384> chunk{};
  while (const ssize_t count = ::read(file.get(), chunk.data(), chunk.size())) {
    if (count < 0 && errno != EINTR) throw_system_error("read " + path.string());
    if (count > 0) contents.append(chunk.data(), count);
    if (contents.size() > max_bytes) {
      throw Error(fmt::format("{} is longer than the limit of {} bytes", path.string(), max_bytes));
    }
  }
  return contents;
}

}  // namespace

void replace_file(const std::filesystem::path& path, std::string_view contents,
                  ReplaceOptions options) {
  const std::string draft = fmt::format("{}.{:08x}.tmp", path.string(), std::random_device()());
  try {
    write_new_file(draft, contents, options);
    if (const int code = rename_afresh(draft, path))
      throw_system_error("replace " + path.string(), code);
  } catch (const Error&) {
    ::unlink(draft.c_str());
    throw;
  }
  if (!options.durable) return;
  const std::string folder = std::filesystem::absolute(path).parent_path();
  const Descriptor handle(::open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (!handle || ::fsync(handle.get()) != 0) throw_system_error("sync " + folder);
}

std::optional<std::string> read_small_file(const std::filesystem::path& path,
                                           std::size_t max_bytes) {
  return retry_while_stale([&] { return read_once(path, max_bytes); });
}

}  // namespace limber
