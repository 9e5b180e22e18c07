#include "batch/noise.hpp"

#include <algorithm>
#include <cmath>

namespace limber {
namespace {

// The estimate remembers about this much progress, in steps at the reference batch...
constexpr double kMemory = 1000;
// ...but at least this many observations, since a single one is mostly noise.
constexpr double kMinObservations = 50;
// Early on it remembers only the last part of the run: the first gradients are far larger.
constexpr double kYoungFraction = 0.25;

constexpr std::int64_t kFirstInterval = 2;
constexpr std::int64_t kYoungSteps = 256;
constexpr std::int64_t kYoungInterval = 4;
constexpr std::int64_t kUsedInterval = 8;

}  // namespace

std::int64_t whole_steps_per_halving(NoiseUse use, std::int64_t steps_done) {
  if (use == NoiseUse::kAdaptation && steps_done < kFirstNoiseObservations * (kFirstInterval + 1))
    return kFirstInterval;
  return steps_done < kYoungSteps ? kYoungInterval : kUsedInterval;
}

void observe_noise(NoiseRecord& noise, const Reduction& step, std::int64_t samples,
                   double progress) {
  if (step.parts < 2) return;
  // In units of weight, such as tokens, and then converted by the weight per sample.
  const double unit_variance = step.scatter / (step.parts - 1);
  const double sample_variance = unit_variance * static_cast<double>(samples) / step.weight;
  const double grad_sqr = step.mean_sqr - unit_variance / step.weight;
  if (!std::isfinite(sample_variance) || !std::isfinite(grad_sqr)) return;

  const double window = std::min(std::max(kMinObservations, kMemory / progress),
                                 1 + kYoungFraction * static_cast<double>(noise.observations));
  const double decay = 1 - 1 / window;
  noise.grad_sqr_sum = decay * noise.grad_sqr_sum + grad_sqr;
  noise.sample_var_sum = decay * noise.sample_var_sum + sample_variance;
  noise.weight = decay * noise.weight + 1;
  ++noise.observations;
}

}  // namespace limber
