#pragma once

#include <string>

namespace limber {

/// Names the running kernel, whose processes share a steady clock. Empty if it does not say.
const std::string& boot_id();

}  // namespace limber
