#pragma once

#include <sys/types.h>

#include <filesystem>
#include <string>
#include <string_view>

#include "limber/base/internal/descriptor.hpp"

namespace limber {

/// Creates a folder and its parents, without syncing them.
void make_folders(const std::filesystem::path& folder);

/// Writes `<stem><extension>` whole or not at all, or if that exists `<stem>.2<extension>`, and so
/// on. Returns the path.
std::filesystem::path write_unused_name(const std::filesystem::path& folder, std::string_view stem,
                                        std::string_view extension, std::string_view contents);

/// A file that grows by whole records: a failed append is cut off, so later ones stay readable.
class RecordFile {
 public:
  /// The first append that succeeds creates the file and starts it with `header`.
  RecordFile(std::filesystem::path path, std::string header)
      : path_(std::move(path)), header_(std::move(header)) {}

  void append(std::string_view records);

 private:
  std::filesystem::path path_;
  std::string header_;
  Descriptor file_;
  off_t size_ = 0;
};

}  // namespace limber
