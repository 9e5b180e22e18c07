#include "limber/metrics/internal/output_files.hpp"

#include <fcntl.h>

#include "limber/base/internal/check.hpp"
#include "limber/base/internal/files.hpp"

namespace limber {

void make_folders(const std::filesystem::path& folder) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  if (error) throw_system_error("create " + folder.string(), error.value());
}

std::filesystem::path write_unused_name(const std::filesystem::path& folder, std::string_view stem,
                                        std::string_view extension, std::string_view contents) {
  make_folders(folder);
  std::filesystem::path path = folder / fmt::format("{}{}", stem, extension);
  for (int number = 2; std::filesystem::exists(path); ++number) {
    path = folder / fmt::format("{}.{}{}", stem, number, extension);
  }
  replace_file(path, contents, {.durable = false});
  return path;
}

void RecordFile::append(std::string_view records) {
  if (!file_) {
    make_folders(path_.parent_path());
    file_ = Descriptor(::open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666));
    if (!file_) throw_system_error("open " + path_.string());
    size_ = ::lseek(file_.get(), 0, SEEK_END);
  }
  const std::string bytes = header_ + std::string(records);
  for (off_t done = 0; done < std::ssize(bytes);) {
    const ssize_t count = ::pwrite(file_.get(), &bytes[done], bytes.size() - done, size_ + done);
    if (count >= 0) {
      done += count;
    } else if (const int code = errno; code != EINTR) {
      // Should this fail too, the next append overwrites the torn record.
      std::ignore = ::ftruncate(file_.get(), size_);
      throw_system_error("write " + path_.string(), code);
    }
  }
  size_ += std::ssize(bytes);
  header_.clear();
}

}  // namespace limber
