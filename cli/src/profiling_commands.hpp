#pragma once

#include "command.hpp"

namespace limber::cli {

Command trace_command();
Command report_command();

}  // namespace limber::cli
