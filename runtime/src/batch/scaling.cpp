#include "limber/runtime/scaling.hpp"

#include <algorithm>
#include <cmath>

#include "limber/base/internal/check.hpp"

namespace limber::scaling {

ScalingRule adascale() {
  return [](const ScalingInput& step) { return step.gain; };
}

ScalingRule adam() {
  return [](const ScalingInput& step) {
    if (step.scales_moments != nullptr) *step.scales_moments = true;
    return std::sqrt(step.gain);
  };
}

ScalingRule adascale_sqrt() {
  return [](const ScalingInput& step) { return std::sqrt(step.gain); };
}

ScalingRule linear() {
  return [](const ScalingInput& step) { return step.scale; };
}

ScalingRule square_root() {
  return [](const ScalingInput& step) { return std::sqrt(step.scale); };
}

ScalingRule legw(double warmup_steps) {
  require(warmup_steps > 0 && std::isfinite(warmup_steps), "warmup_steps", warmup_steps,
          "be above 0");
  return [warmup_steps](const ScalingInput& step) {
    const double warmth = (step.progress + step.gain) / (step.scale * warmup_steps);
    return std::sqrt(step.scale) * std::min(1.0, warmth);
  };
}

}  // namespace limber::scaling
