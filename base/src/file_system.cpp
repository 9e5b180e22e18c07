#include "limber/base/internal/file_system.hpp"

#include <fcntl.h>
#include <sys/stat.h>

#include "limber/base/internal/check.hpp"
#include "limber/base/internal/fresh_look.hpp"

namespace limber {
namespace {

class RealWritableFile final : public WritableFile {
 public:
  explicit RealWritableFile(std::string path)
      : path_(std::move(path)), file_(open_afresh(path_, O_WRONLY | O_CREAT | O_EXCL)) {
    if (!file_) fail("create ");
  }

  void append(std::string_view bytes) override {
    while (!bytes.empty()) {
      const ssize_t written = ::write(file_.get(), bytes.data(), bytes.size());
      if (written < 0 && errno != EINTR) fail("write ");
      if (written > 0) bytes.remove_prefix(written);
    }
  }

  void sync_and_close() override {
    if (::fsync(file_.get()) != 0) fail("sync ");
    if (::close(file_.release()) != 0) fail("close ");
  }

 private:
  [[noreturn]] void fail(const char* action, int code = errno) const {
    throw_system_error(action + path_, code);
  }

  std::string path_;
  Descriptor file_;
};

class RealReadableFile final : public ReadableFile {
 public:
  // Without O_NONBLOCK, opening a FIFO would wait for a writer.
  explicit RealReadableFile(std::string path)
      : path_(std::move(path)), file_(open_afresh(path_, O_RDONLY | O_NONBLOCK)) {
    struct stat status{};
    if (!file_ || ::fstat(file_.get(), &status) != 0) throw_system_error("open " + path_);
    if (!S_ISREG(status.st_mode)) throw Error(path_ + " is not a regular file");
    size_ = status.st_size;
  }

  [[nodiscard]] std::uint64_t size() const override { return size_; }

  void read(std::span<char> buffer) override {
    while (!buffer.empty()) {
      const ssize_t count = ::read(file_.get(), buffer.data(), buffer.size());
      if (count == 0) throw Error(path_ + " ends early");
      if (count < 0 && errno != EINTR) throw_system_error("read " + path_);
      if (count > 0) buffer = buffer.subspan(count);
    }
  }

 private:
  std::string path_;
  Descriptor file_;
  std::uint64_t size_ = 0;
};

std::vector<std::string> list_once(const std::filesystem::path& path) {
  refresh_folder(path);
  std::vector<std::string> names;
  std::error_code error;
  for (std::filesystem::directory_iterator entry(path, error);
       !error && entry != std::filesystem::directory_iterator(); entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  if (error && error.value() != ENOENT) throw_system_error("list " + path.string(), error.value());
  return names;
}

class RealFileSystem final : public FileSystem {
 public:
  std::unique_ptr<WritableFile> create(const Path& path) override {
    return std::make_unique<RealWritableFile>(path);
  }

  std::unique_ptr<ReadableFile> open(const Path& path) override {
    return std::make_unique<RealReadableFile>(path);
  }

  void create_directory(const Path& path) override {
    refresh_name(path);
    if (::mkdir(path.c_str(), 0777) != 0 && errno != EEXIST) {
      throw_system_error("create " + path.string());
    }
  }

  void sync_directory(const Path& path) override {
    const Descriptor handle(::open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    // EINVAL: this file system changes directories synchronously and has nothing to sync.
    if (!handle || (::fsync(handle.get()) != 0 && errno != EINVAL)) {
      throw_system_error("sync " + path.string());
    }
  }

  bool rename(const Path& from, const Path& to) override {
    const int code = rename_afresh(from, to);
    if (code == 0) return true;
    if (code == ENOTEMPTY || code == EEXIST) return false;
    throw_system_error(fmt::format("rename {} to {}", from.string(), to.string()), code);
  }

  // Goes on past what it cannot remove, as NFS keeps a file that is open on this host.
  void discard(const Path& path) override {  // NOLINT(misc-no-recursion)
    if (::unlink(path.c_str()) == 0 || errno != EISDIR) return;
    try {
      for (const std::string& name : list(path)) discard(path / name);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): it may be empty all the same
    }
    ::rmdir(path.c_str());
  }

  std::vector<std::string> list(const Path& path) override {
    return retry_while_stale([&] { return list_once(path); });
  }

  bool exists(const Path& path) override {
    refresh_name(path);
    struct stat status{};
    if (::lstat(path.c_str(), &status) == 0) return true;
    if (errno == ENOENT || errno == ENOTDIR || errno == ESTALE) return false;
    throw_system_error("examine " + path.string());
  }
};

}  // namespace

FileSystem& FileSystem::real() {
  static RealFileSystem instance;
  return instance;
}

void FileSystem::create_directories(const Path& path) {
  if (exists(path)) return;
  const Path parent = std::filesystem::absolute(path).parent_path();
  create_directories(parent);
  create_directory(path);
  sync_directory(parent);
}

}  // namespace limber
