#include "telemetry/straggler_watch.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace limber {
namespace {

constexpr double kRoundSeconds = 0.25;
constexpr std::int64_t kMinRoundSteps = 4;
// Bounds a round when steps suddenly become slower.
constexpr std::int64_t kMaxRoundSteps = 16384;

struct Share {
  std::int64_t rank;
  std::int64_t steps;
  double working_seconds;
  double round_seconds;
};

}  // namespace

std::vector<Straggler> StragglerWatch::end_round(std::int64_t steps_done, Clock::duration working,
                                                 Clock::time_point now) {
  if (plane_.size() == 1) {
    next_step_ = std::numeric_limits<std::int64_t>::max();
    return {};
  }
  const Share share{plane_.rank(), round_steps_, Seconds(working - working_before_).count(),
                    seconds_between(round_began_, now)};
  round_steps_ = kMinRoundSteps;
  std::vector<Straggler> named = pending_ ? read_last_round() : std::vector<Straggler>();
  if (share.steps > 0) {
    pending_ = plane_.start(Lane::kVotes, "the start of a training step", detail::to_bytes(share),
                            [](std::string& total, std::string_view part) { total += part; });
  }
  next_step_ = steps_done + round_steps_;
  working_before_ = working;
  round_began_ = now;
  return named;
}

std::vector<Straggler> StragglerWatch::read_last_round() {
  const auto shares = detail::from_bytes<std::vector<Share>>(plane_.wait(*pending_));
  const auto steps = static_cast<double>(shares.front().steps);
  const double round_seconds = std::max(shares.front().round_seconds, 1e-9);
  round_steps_ = std::clamp<std::int64_t>(std::llround(kRoundSeconds * steps / round_seconds),
                                          kMinRoundSteps, kMaxRoundSteps);
  if (plane_.rank() != 0) return {};
  std::vector<double> seconds_per_step(shares.size());
  for (const Share& share : shares) seconds_per_step.at(share.rank) = share.working_seconds / steps;
  return detector_.observe(seconds_per_step, round_seconds);
}

}  // namespace limber
