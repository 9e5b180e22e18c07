#pragma once

#include "command.hpp"

namespace limber::cli {

Command inspect_command();

}  // namespace limber::cli
