#pragma once

#include <fmt/format.h>

#include <charconv>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "limber/base/internal/check.hpp"

namespace limber {

using Variables = std::map<std::string, std::string, std::less<>>;

/// The process's environment. A variable that is empty counts as unset.
Variables read_environment();

inline std::optional<std::string> lookup(const Variables& variables, std::string_view name) {
  const auto found = variables.find(name);
  return found == variables.end() ? std::nullopt : std::optional(found->second);
}

/// Throws a UsageError that names `field` unless all of `text` is a number.
template <class Number>
Number parse_number(std::string_view field, std::string_view text) {
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  require(error == std::errc() && end == text.data() + text.size(), field,
          fmt::format("\"{}\"", text),
          std::is_floating_point_v<Number> ? "be a number" : "be a whole number in range");
  return value;
}

}  // namespace limber
