#include "batch/batch_controller.hpp"

#include <algorithm>
#include <ranges>

#include "batch/irregular_time.hpp"
#include "batch/noise.hpp"
#include "limber/base/error.hpp"
#include "limber/fit/fit.hpp"

namespace limber {
namespace {

// The noise is measured better at a larger batch, so a wrong estimate does not climb far.
constexpr std::int64_t kFreshNoiseObservations = 4;
// Padded or short steps are never timed; after this many steps without a lap, the rest must do.
constexpr std::int64_t kPatienceSteps = 64;

// The pause between thoughts grows with the time since the last change.
constexpr Seconds kMinPause{0.02};
constexpr Seconds kMaxPause{30};
constexpr double kPauseFraction = 0.2;

constexpr double kNewsworthyChange = 1.03;

// A fit costs milliseconds; it is worth redoing when a row is new, or has moved against another.
bool has_news(const ProfileTable& profile, const ProfileTable& fitted_on) {
  if (!std::ranges::equal(std::views::keys(profile), std::views::keys(fitted_on))) return true;
  std::vector<double> changes;
  for (const auto& [key, row] : profile)
    changes.push_back(mean_step(row) / mean_step(fitted_on.at(key)));
  const auto [least, most] = std::ranges::minmax(changes);
  return most > kNewsworthyChange * least;
}

bool is_ready(const std::future<std::optional<Decision>>& thought) {
  return thought.wait_for(Seconds(0)) != std::future_status::timeout;
}

}  // namespace

BatchController::BatchController(Allocation allocation, BatchLimits limits, JobRecord& record,
                                 const LoaderRecord& loader, Logger log, std::launch launch)
    : allocation_(allocation),
      limits_(limits),
      record_(record),
      loader_(loader),
      log_(std::move(log)),
      launch_(launch),
      costs_(record, allocation) {}

std::optional<Decision> BatchController::decide_now(Split current) {
  if (loader_.noise.observations < kFirstNoiseObservations) return std::nullopt;
  const Situation saved = situation(current);
  // A size that the last launch chose is measured first, or short launches would keep doubling it.
  const bool ran_here = std::ranges::any_of(saved.profile, [this](const auto& row) {
    return row.first.num_nodes == allocation_.num_nodes &&
           row.first.num_replicas == allocation_.num_replicas;
  });
  if (ran_here && !saved.profile.contains(key_of(current))) return std::nullopt;
  return think(saved);
}

void BatchController::observe(Split current, std::optional<double> seconds, Clock::time_point now) {
  if (current != current_) {
    current_ = current;
    change_pending_ = false;
    steps_at_current_ = 0;
    observations_at_change_ = loader_.noise.observations;
    changed_at_ = thought_at_ = now;
  }
  ++steps_at_current_;
  // A thought may take the trainer's core.
  const bool thinking = thought_.valid() && !is_ready(thought_);
  costs_.observe(current, thinking ? std::nullopt : seconds);
  if (change_pending_ || thought_.valid()) return;
  const Seconds pause =
      std::clamp<Seconds>((now - changed_at_) * kPauseFraction, kMinPause, kMaxPause);
  if (now - thought_at_ < pause || !has_evidence()) return;
  thought_at_ = now;
  thought_ = std::async(launch_, [this, copy = situation(current)] { return think(copy); });
}

std::optional<Decision> BatchController::take_decision() {
  if (!thought_.valid() || !is_ready(thought_)) return std::nullopt;
  std::optional<Decision> decision = thought_.get();
  change_pending_ = decision.has_value();
  return decision;
}

Situation BatchController::situation(Split current) {
  return {.profile = costs_.steady(),
          .allocation = allocation_,
          .limits = limits_,
          .noise = {loader_.grad_sqr(), loader_.grad_var()},
          .current = current,
          .doubts = costs_.doubts(),
          .gradient_bytes = record_.gradient_bytes};
}

ProfileKey BatchController::key_of(Split split) const {
  return {allocation_.num_nodes, allocation_.num_replicas,
          split.local_bsz(allocation_.num_replicas)};
}

bool BatchController::has_evidence() const {
  return loader_.noise.observations >=
             std::max(kFirstNoiseObservations, observations_at_change_ + kFreshNoiseObservations) &&
         (costs_.has_lap() || steps_at_current_ >= kPatienceSteps);
}

std::optional<Decision> BatchController::think(const Situation& situation) {
  try {
    // A squared norm that came out at zero is lost in the noise, and would justify any batch.
    if (situation.profile.empty() || situation.noise.sqr <= 0) return std::nullopt;
    if (!model_ || has_news(situation.profile, fitted_on_)) {
      model_ = fit_model(situation.profile, {.gradient_bytes = situation.gradient_bytes}).model;
      fitted_on_ = situation.profile;
    }
    return decide(situation, *model_);
  } catch (const Error& error) {
    log_.warn("keeping the batch size: {}", error.what());
    return std::nullopt;
  }
}

}  // namespace limber
