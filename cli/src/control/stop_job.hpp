#pragma once

#include "job_watch.hpp"
#include "limber/base/internal/time.hpp"

namespace limber::cli {

/// Tells a running job, and its `limber run` if it has one, to save and stop. Returns how it has
/// ended. Throws an Error if it cannot be told, or has not ended after `timeout`.
JobStatus stop_job(JobWatch& watch, JobStatus status, Seconds timeout);

}  // namespace limber::cli
