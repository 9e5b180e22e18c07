#include "preconditioner.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace limber {
namespace {

constexpr std::int64_t kMinUpdates = 5;
// Of the tensor's mean. An element that has had no gradient yet, as in a rare token's embedding,
// would otherwise count 1/epsilon² times when it gets one, and swamp the estimate for long.
constexpr double kDamping = 1e-3;
constexpr double kSmallestFloor = 1e-30;

double mean_of(std::span<const float> values) {
  std::array<float, 32> sums{};
  const std::size_t whole = values.size() - values.size() % sums.size();
  for (std::size_t at = 0; at < whole; at += sums.size()) {
    for (std::size_t lane = 0; lane < sums.size(); ++lane) sums[lane] += values[at + lane];
  }
  for (const float value : values.subspan(whole)) sums[0] += value;
  return std::accumulate(sums.begin(), sums.end(), 0.0) / static_cast<double>(values.size());
}

}  // namespace

void fill_norm_factors(const SecondMoment& moment, std::span<float> factors) {
  const double mean = moment.updates < kMinUpdates ? 0 : mean_of(moment.values);
  if (!(mean > 0)) {
    std::ranges::fill(factors, 0.0F);
    return;
  }
  const double bias = 1 - std::pow(moment.decay, static_cast<double>(moment.updates));
  const auto floor = static_cast<float>(
      std::max(kDamping * mean + bias * moment.epsilon * moment.epsilon, kSmallestFloor));
  std::ranges::transform(
      moment.values, factors.begin(),
      [scale = static_cast<float>(bias), floor](float value) { return scale / (value + floor); });
}

}  // namespace limber
