#pragma once

#include "guard.hpp"
#include "run_options.hpp"

namespace limber::cli {

/// Launches the job, resizes and restarts it, and returns its exit code once it has ended.
int supervise(const RunOptions& options, SignalInbox& signals);

}  // namespace limber::cli
