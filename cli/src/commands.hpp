#pragma once

#include "command.hpp"

namespace limber::cli {

Command run_command();
Command resize_command();
Command inspect_command();

}  // namespace limber::cli
