#pragma once

#include "limber/checkpoint/internal/manifest.hpp"
#include "support/scratch.hpp"

namespace limber::test {

/// Edits a checkpoint's manifest and gives it a matching checksum.
inline void forge(const std::filesystem::path& checkpoint, std::string_view from,
                  std::string_view to) {
  std::string text = read_file(checkpoint / "manifest.json");
  text.replace(text.find(from), from.size(), to);
  write_file(checkpoint / "manifest.json", seal_manifest(text.substr(text.find('\n') + 1)));
}

}  // namespace limber::test
