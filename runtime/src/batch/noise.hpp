#pragma once

#include <cstdint>

#include "limber/collective/internal/reducer.hpp"
#include "limber/runtime/internal/job_record.hpp"

namespace limber {

/// The estimates that the first choice of a batch size waits for.
inline constexpr std::int64_t kFirstNoiseObservations = 8;

enum class NoiseUse : std::uint8_t { kGain, kAdaptation };

/// A step of one micro-batch is halved now and then, to measure the noise: the more often, the
/// younger the estimate is and the more depends on it.
std::int64_t whole_steps_per_halving(NoiseUse use, std::int64_t steps_done);

/// Adds one step's unbiased estimates of the gradient's squared norm and per-sample variance to the
/// smoothed ones. The step had `samples`, and the job has made `progress` since the last estimate.
/// A step of a single micro-batch tells nothing, and is ignored.
void observe_noise(NoiseRecord& noise, const Reduction& step, std::int64_t samples,
                   double progress);

}  // namespace limber
