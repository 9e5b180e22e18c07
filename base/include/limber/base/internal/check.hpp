#pragma once

#include <fmt/format.h>

#include <cerrno>
#include <string_view>

#include "limber/base/error.hpp"

namespace limber {

/// Throws a UsageError such as "batch_size is 0, but must be at least 1" unless `holds`.
template <class Value>
void require(bool holds, std::string_view field, const Value& value, std::string_view rule) {
  if (!holds) throw UsageError(fmt::format("{} is {}, but must {}", field, value, rule));
}

/// Throws an Error such as "cannot open x: Permission denied".
[[noreturn]] void throw_system_error(std::string_view action, int code = errno);

}  // namespace limber
