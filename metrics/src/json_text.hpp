#pragma once

#include <nlohmann/json.hpp>
#include <string>

namespace limber {

/// Bytes that are not UTF-8 become U+FFFD, so that no name can make a file fail.
inline std::string json_text(const nlohmann::json& value, int indent = -1) {
  return value.dump(indent, ' ', false, nlohmann::json::error_handler_t::replace);
}

}  // namespace limber
