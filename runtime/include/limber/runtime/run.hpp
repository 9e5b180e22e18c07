#pragma once

#include <functional>

#include "limber/runtime/job.hpp"
#include "limber/runtime/settings.hpp"

namespace limber {

/// Unwinds the trainer's stack when the job stops or loses a peer, after the checkpoint is saved.
/// It is no std::exception, so that ordinary handlers let it pass; `catch (...)` should rethrow it.
class Interrupt {};

/// Runs `trainer` as one rank of a job, and returns the process's exit code (see
/// limber::exit_code). Meanwhile SIGTERM, SIGUSR1 and SIGINT ask the job to stop, and SIGPIPE is
/// ignored.
[[nodiscard]] int run(const std::function<void(Job&)>& trainer);
[[nodiscard]] int run(const Settings& settings, const std::function<void(Job&)>& trainer);

}  // namespace limber
