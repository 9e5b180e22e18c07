#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace limber::tables {

/// The decimal mark that a number proves its table to use: '.', ',' or 0 if it proves neither.
char proven_decimal_mark(std::string_view cell);

/// The digits of a whole number such as 1,024 or 1 024, or nothing if its groups are uneven.
std::optional<std::string> ungrouped(std::string_view whole);

/// Whether a number such as 1,024 could be either a fraction or thousands.
bool is_ambiguous(std::string_view cell);

/// A finite number, times ten to `exponent`. `decimal_mark` settles only an ambiguous one.
std::optional<double> parse_number(std::string_view cell, char decimal_mark, int exponent = 0);

}  // namespace limber::tables
