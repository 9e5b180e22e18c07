#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace limber {

/// Such as "850 us", "12.3 ms", "4.2 s", "3 min 05 s" or "2 h 07 min".
std::string duration_text(double seconds);

/// About three digits, such as "0.25", "812", "12.3k" or "4.1M".
std::string quantity_text(double value);

/// Such as "1 node" or "2 nodes".
std::string count_text(std::int64_t count, std::string_view noun);

}  // namespace limber
