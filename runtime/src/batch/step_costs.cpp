#include "batch/step_costs.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "batch/irregular_time.hpp"
#include "limber/runtime/internal/planning.hpp"

namespace limber {
namespace {

// A leg is left out of the pace if it is slower than the fastest by this many usual changes.
constexpr double kIrregularChanges = 3;

// While a new size warms up, a change of pace is taken to be mostly its own.
constexpr std::int64_t kWarmingLaps = 10;
constexpr double kWarmingUnrest = 4;

// Deviations of logarithms.
constexpr double kUsualError = 0.03;  // of a lap, or of a saved level
constexpr double kColdError = 0.3;    // of first steps, which allocate buffers and tune kernels
constexpr double kUnknown = 10;

// A lasting change of speed may have hit only a part of the step, such as the network. So a level
// is in doubt by half of the change since it was timed, and is forgotten once that exceeds
// kColdError.
constexpr double kStaleShare = 0.5;
constexpr double kLastingLaps = 8;

// Trials become ever rarer, down to one in about a thousand steps.
constexpr std::int64_t kLapsPerHeldLap = 3;
constexpr std::int64_t kMostHeldLaps = 256;

double square(double value) {
  return value * value;
}

ProfileRow growth(const ProfileRow& before, const ProfileRow& after) {
  return {after.accum_count - before.accum_count,
          after.accum_step_time - before.accum_step_time,
          after.optim_count - before.optim_count,
          after.optim_step_time - before.optim_step_time,
          after.optim_sync_time - before.optim_sync_time,
          after.optim_update_time - before.optim_update_time,
          after.data_wait_time - before.data_wait_time};
}

double waiting_share(const ProfileRow& row) {
  return row.data_wait_time / (row.accum_step_time + row.optim_step_time);
}

// Without the waits for data, since prefetchers deliver in bursts.
double pace_of(const ProfileRow& row) {
  return mean_step(row) * (1 - waiting_share(row));
}

ProfileRow at_pace(ProfileRow row, double pace) {
  const double factor = pace / pace_of(row);
  for (double* sum : {&row.accum_step_time, &row.optim_step_time, &row.optim_sync_time,
                      &row.optim_update_time, &row.data_wait_time}) {
    *sum *= factor;
  }
  return row;
}

}  // namespace

ProfileTable steadied_profile(const JobRecord& record) {
  ProfileTable table = record.costs.steadied_rows;
  table.insert(record.profile.begin(), record.profile.end());
  std::erase_if(table, [](const auto& entry) { return entry.second == ProfileRow(); });
  return table;
}

StepCosts::StepCosts(JobRecord& record, Allocation allocation)
    : record_(record),
      key_{allocation.num_nodes, allocation.num_replicas, 0},
      unknowns_{{.covariances = {square(kColdError)}}},
      unrest_(square(kUsualError)) {
  for (const auto& [key, row] : steadied_profile(record)) {
    if (Allocation{key.num_nodes, key.num_replicas} == allocation && pace_of(row) > 0)
      add_size(key.local_bsz, std::log(pace_of(row)), kUsualError).legs = growth({}, row);
  }
}

StepCosts::Size& StepCosts::add_size(std::int64_t local_bsz, double level, double deviation) {
  // A forgotten size keeps its place in the filter.
  const auto [entry, is_new] = sizes_.try_emplace(local_bsz, Size{.unknown = unknowns_.size()});
  if (is_new) unknowns_.push_back({.mean = level});
  for (Unknown& each : unknowns_) each.covariances.resize(unknowns_.size());
  const std::size_t index = entry->second.unknown;
  unknowns_[index].covariances[index] += square(deviation);
  return entry->second;
}

void StepCosts::observe(Split split, std::optional<double> seconds) {
  const std::int64_t local_bsz = split.local_bsz(key_.num_replicas);
  const bool changed = std::exchange(key_.local_bsz, local_bsz) != local_bsz;
  const auto found = record_.profile.find(key_);
  const ProfileRow row = found == record_.profile.end() ? ProfileRow() : found->second;
  if (changed) {
    seen_ = row;
    lap_ = {};
    laps_here_ = 0;
    return;
  }
  lap_.steps += seconds ? 1 : 0;
  lap_.seconds += seconds.value_or(0);
  const ProfileRow leg = growth(seen_, row);
  if (!(pace_of(leg) > 0)) return;
  seen_ = row;
  lap_.legs[lap_.legs_done++] = leg;
  if (lap_.legs_done == kLegs) finish(std::exchange(lap_, {}), split.micro_batches);
}

void StepCosts::finish(const Lap& lap, std::int64_t micro_batches) {
  const double fastest = pace_of(std::ranges::min(lap.legs, {}, pace_of));
  ProfileRow regular;
  for (const ProfileRow& leg : lap.legs) {
    if (pace_of(leg) <= fastest * std::exp(kIrregularChanges * std::sqrt(unrest_))) regular += leg;
  }
  const double step = (regular.accum_step_time + regular.optim_step_time) /
                      static_cast<double>(regular.optim_count);
  book_irregular_time(record_.costs, key_, lap.steps, micro_batches,
                      lap.seconds - step * static_cast<double>(lap.steps));

  const double log_pace = std::log(pace_of(regular));
  const auto laps = static_cast<double>(++laps_);
  if (laps_here_++ == 0) {
    const auto known = sizes_.find(key_.local_bsz);
    const bool is_new = known == sizes_.end() || known->second.legs.optim_count == 0;
    const double deviation =
        is_new ? kUnknown : staleness(known->second) + (known->second.cold ? kColdError : 0);
    add_size(key_.local_bsz, log_pace, deviation).cold = is_new;
  } else {
    unrest_ += (square(log_pace - last_log_pace_) - unrest_) / laps;
  }
  last_log_pace_ = log_pace;

  Size& size = sizes_.at(key_.local_bsz);
  if (size.cold && laps_here_ <= kWarmingLaps)
    unknowns_[size.unknown].covariances[size.unknown] += kWarmingUnrest * unrest_;
  filter(size.unknown, log_pace);
  mean_slowness_ += (unknowns_[0].mean - mean_slowness_) / laps;
  lasting_slowness_ += (unknowns_[0].mean - lasting_slowness_) / std::min(laps, kLastingLaps);
  size.timed_at = lasting_slowness_;
  if (is_held()) forget_stale_sizes();
  size.legs += regular;
}

void StepCosts::filter(std::size_t level, double log_pace) {
  // The change between two laps is made of the drift and both laps' errors, taken to be alike.
  const double noise = unrest_ / 3;
  unknowns_[0].covariances[0] += noise;
  for (Unknown& each : unknowns_) each.with_lap = each.covariances[0] + each.covariances[level];
  const double surprise = log_pace - unknowns_[0].mean - unknowns_[level].mean;
  const double variance = unknowns_[0].with_lap + unknowns_[level].with_lap + noise;
  for (Unknown& each : unknowns_) {
    each.mean += each.with_lap * surprise / variance;
    for (std::size_t other = 0; other < unknowns_.size(); ++other)
      each.covariances[other] -= each.with_lap * unknowns_[other].with_lap / variance;
  }
}

void StepCosts::forget_stale_sizes() {
  for (auto& [local_bsz, size] : sizes_) {
    if (size.legs.optim_count == 0 || staleness(size) <= kColdError) continue;
    size.legs = record_.costs.steadied_rows[{key_.num_nodes, key_.num_replicas, local_bsz}] = {};
    sizes_.at(key_.local_bsz).legs = {};  // its parts' shares have changed too
  }
}

bool StepCosts::is_held() const {
  return has_lap() && laps_here_ >= std::min(laps_ / kLapsPerHeldLap, kMostHeldLaps);
}

double StepCosts::staleness(const Size& size) const {
  return kStaleShare * std::abs(lasting_slowness_ - size.timed_at);
}

ProfileTable StepCosts::steady() {
  for (const auto& [local_bsz, size] : sizes_) {
    if (laps_ == 0 || size.legs.optim_count == 0) continue;
    record_.costs.steadied_rows[{key_.num_nodes, key_.num_replicas, local_bsz}] =
        at_pace(size.legs, std::exp(unknowns_[size.unknown].mean + mean_slowness_));
  }
  return corrected_profile(record_);
}

std::map<std::int64_t, double> StepCosts::doubts() const {
  if (!is_held()) return {};
  const std::size_t here = sizes_.at(key_.local_bsz).unknown;
  std::map<std::int64_t, double> doubts;
  for (const auto& [local_bsz, size] : sizes_) {
    if (local_bsz == key_.local_bsz || size.legs.optim_count == 0) continue;
    const std::vector<double>& covariances = unknowns_[size.unknown].covariances;
    const double variance =
        covariances[size.unknown] - 2 * covariances[here] + unknowns_[here].covariances[here];
    const double cold = size.cold && local_bsz > key_.local_bsz ? kColdError : 0;
    const double laps = static_cast<double>(size.legs.optim_count) / kLegs;
    doubts[local_bsz] = std::expm1(std::sqrt(variance + square(staleness(size) + cold) +
                                             square(waiting_share(size.legs)) / laps));
  }
  return doubts;
}

}  // namespace limber
