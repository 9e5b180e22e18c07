#pragma once

#include <functional>

#include "limber/runtime/job.hpp"
#include "limber/runtime/settings.hpp"

namespace limber {

/// Unwinds the trainer's stack when the job stops or its ranks change, once the state is safe.
/// It is no std::exception, so that ordinary handlers let it pass; `catch (...)` should rethrow it.
class Interrupt {};

/// Runs `trainer` as one rank of a job, and returns the process's exit code (see
/// limber::exit_code). Meanwhile SIGTERM, SIGUSR1 and SIGINT ask the job to stop, and SIGPIPE is
/// ignored. With elastic.min_replicas, it calls `trainer` again whenever ranks come or go.
[[nodiscard]] int run(const std::function<void(Job&)>& trainer);
[[nodiscard]] int run(const Settings& settings, const std::function<void(Job&)>& trainer);

}  // namespace limber
