#pragma once

#include <string>
#include <string_view>

namespace limber {

/// Throws a UsageError unless `name` is 1 to 256 bytes of UTF-8, and so comes back unchanged from
/// a checkpoint.
void require_plain_name(std::string_view field, const std::string& name);

}  // namespace limber
