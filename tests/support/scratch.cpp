#include "support/scratch.hpp"

#include <cstdlib>

#include "limber/base/internal/check.hpp"
#include "limber/base/internal/files.hpp"

namespace limber::test {

Scratch::Scratch() {
  std::string pattern = std::filesystem::temp_directory_path() / "limber-test-XXXXXX";
  if (::mkdtemp(pattern.data()) == nullptr) throw_system_error("create " + pattern);
  path_ = pattern;
}

Scratch::~Scratch() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

std::string read_file(const std::filesystem::path& path) {
  return read_small_file(path, std::size_t{1} << 30).value_or("");
}

void write_file(const std::filesystem::path& path, std::string_view contents) {
  replace_file(path, contents, {.durable = false});
}

std::filesystem::path source_path(std::string_view relative) {
  return std::filesystem::path(LIMBER_SOURCE_DIR) / relative;
}

}  // namespace limber::test
