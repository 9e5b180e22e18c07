#pragma once

#include <filesystem>
#include <string>
#include <string_view>

namespace limber::test {

/// A temporary folder, removed with the object.
class Scratch {
 public:
  Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  [[nodiscard]] const std::filesystem::path& path() const { return path_; }
  std::filesystem::path operator/(std::string_view name) const { return path_ / name; }

 private:
  std::filesystem::path path_;
};

/// The file's contents, or an empty string if there is no such file.
std::string read_file(const std::filesystem::path& path);
void write_file(const std::filesystem::path& path, std::string_view contents);

/// A file of this repository.
std::filesystem::path source_path(std::string_view relative);

}  // namespace limber::test
