#pragma once

#include <string>
#include <string_view>
#include <vector>

namespace limber {

/// The number of letters to add, remove or replace.
std::size_t edit_distance(std::string_view from, std::string_view to);

/// The one of the `known` names, which may have a section before a dot, that was most likely meant.
std::string nearest_name(std::string_view name, const std::vector<std::string>& known);

}  // namespace limber
