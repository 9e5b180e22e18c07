#pragma once

#include <map>
#include <string>

#include "limber/runtime/settings.hpp"

namespace limber {

/// Hashes of this process's executable, arguments and settings, by the names that an error uses.
std::map<std::string, std::string> identify_program(const Settings& settings);

}  // namespace limber
