#pragma once

#include "command.hpp"

namespace limber::cli {

Command run_command();
Command status_command();
Command stop_command();
Command resize_command();
Command inspect_command();
Command export_command();
Command fit_command();
Command predict_command();
Command plan_command();
Command report_command();
Command trace_command();

}  // namespace limber::cli
