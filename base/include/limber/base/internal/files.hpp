#pragma once

#include <cstddef>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

namespace limber {

struct ReplaceOptions {
  bool durable = true;      ///< Sync the file and its folder.
  bool owner_only = false;  ///< Mode 0600.
};

/// Replaces a file so that readers see the old contents or the new, never a mixture.
void replace_file(const std::filesystem::path& path, std::string_view contents,
                  ReplaceOptions options = {});

/// The file's contents, or nothing if it does not exist. A longer file is an Error.
std::optional<std::string> read_small_file(const std::filesystem::path& path,
                                           std::size_t max_bytes = std::size_t{1} << 20);

}  // namespace limber
