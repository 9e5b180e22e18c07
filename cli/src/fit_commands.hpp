#pragma once

#include "command.hpp"

namespace limber::cli {

Command fit_command();
Command predict_command();
Command plan_command();

}  // namespace limber::cli
