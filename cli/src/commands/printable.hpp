#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>

namespace limber::cli {

/// Keeps text that came from files from acting on the terminal.
inline std::string printable(std::string_view text) {
  std::string result;
  for (const unsigned char byte : text) {
    const bool control = byte < ' ' || byte == 0x7f;
    result += control ? fmt::format("\\x{:02x}", byte) : std::string(1, static_cast<char>(byte));
  }
  return result;
}

}  // namespace limber::cli
