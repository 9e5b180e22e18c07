#pragma once

#include "common/environment.hpp"
#include "limber/base/internal/logger.hpp"
#include "limber/runtime/settings.hpp"

namespace limber {

/// Lays the file named by LIMBER_CONFIG, then the LIMBER_ variables, over the settings from the
/// code. Throws a UsageError for a bad file, key or value.
Settings read_settings(Settings from_code, const Variables& variables);

/// Each key with its value.
std::map<std::string, std::string> describe_settings(Settings settings);

LogLevel log_level(const Settings& settings);

}  // namespace limber
