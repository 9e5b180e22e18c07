#pragma once

#include <cstdint>

#include "limber/collective/internal/reducer.hpp"
#include "limber/runtime/internal/job_record.hpp"

namespace limber {

/// Adds one step's unbiased estimates of the gradient's squared norm and per-sample variance to the
/// smoothed ones. The step had `samples`, and the job has made `progress` since the last estimate.
/// A step of a single micro-batch tells nothing, and is ignored.
void observe_noise(NoiseRecord& noise, const Reduction& step, std::int64_t samples,
                   double progress);

}  // namespace limber
