#include "batch/paired_timings.hpp"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace limber {
namespace {

// A larger size's first laps share the machine with a save, new buffers and a kernel's tuning.
constexpr std::int64_t kColdLaps = 3;
constexpr double kColdDoubt = 0.3;
constexpr double kColdWeight = 0.25;

constexpr std::size_t kRememberedDifferences = 5;
// Decides only between sizes that this launch has not compared.
constexpr double kAnchorWeight = 0.02;
constexpr int kSweeps = 200;

// A machine whose laps vary by less than this is steady, and nothing is timed a third time.
constexpr double kSteadyDrift = 0.05;
constexpr double kSavedDriftShare = 0.25;
constexpr double kDoubtInDeviations = 1.5;
constexpr int kVisitsThatLessenDoubt = 4;
constexpr std::int64_t kSettledLaps = 3;
// A size is kept for this share of the launch so far, so that trials become ever rarer.
constexpr double kHeldShare = 1.0 / 3;

// Half or twice the speed, for long, is more than drift: a congested network, or other machines.
constexpr double kStrangeSlowness = std::numbers::ln2;
constexpr std::int64_t kFirstStrangeLaps = 8;
constexpr std::int64_t kStrangeBackOff = 4;  // so that recurring slow spells come to count as drift

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

}  // namespace

bool PairedTimings::Size::is_new_within(std::int64_t most_laps) const {
  return !saved && visits == 1 && laps <= most_laps;
}

double PairedTimings::Size::surcharge() const {
  return laps > 0 ? std::log(mean_sum / pace_sum) : 0;
}

PairedTimings::PairedTimings(const ProfileTable& profile, ProfileTable& steadied_rows,
                             Allocation allocation)
    : profile_(profile),
      steadied_rows_(steadied_rows),
      key_{allocation.num_nodes, allocation.num_replicas, 0},
      most_strange_laps_(kFirstStrangeLaps) {
  for (const auto& [key, row] : corrected_profile()) {
    if (!is_here(key) || row.optim_count <= 0 || row.optim_step_time <= 0) continue;
    const double level = std::log(mean_step(row));
    sizes_[key.local_bsz] = {.level = level, .anchor = level, .saved = true};
  }
}

void PairedTimings::observe(std::int64_t local_bsz) {
  const bool changed = std::exchange(key_.local_bsz, local_bsz) != local_bsz;
  const auto row = profile_.find(key_);
  if (changed) {
    timer_.begin(row == profile_.end() ? ProfileRow() : row->second);
    laps_here_ = 0;
    if (const auto size = sizes_.find(local_bsz); size != sizes_.end()) ++size->second.visits;
  } else if (row != profile_.end()) {
    if (const std::optional<Lap> lap = timer_.read(row->second)) add(*lap);
  }
}

void PairedTimings::add(const Lap& lap) {
  if (lap.pace <= 0 || lap.counted.optim_step_time <= 0) return;
  if (strange_laps_ == most_strange_laps_) start_afresh();
  const bool changed = last_lap_ && last_lap_->local_bsz != key_.local_bsz;
  if (changed) lap_before_change_ = last_lap_;
  Size& size = sizes_.try_emplace(key_.local_bsz, Size{.visits = 1}).first->second;
  count(lap, size);

  PastLap latest{key_.local_bsz, std::log(lap.pace), size.is_new_within(kColdLaps)};
  const double level = latest.log_pace + size.surcharge();
  // Each lap of a new size takes the place of the one before, until one is warm.
  const bool warming = size.is_new_within(kColdLaps + 1);
  if (warming) {
    size.level = size.anchor = level - (lap_before_change_ ? lap_before_change_->slowness : 0);
  }
  if (lap_before_change_ && (changed || warming)) compare(*lap_before_change_, latest, warming);
  latest.slowness = level - size.level;
  strange_laps_ = std::abs(latest.slowness) > kStrangeSlowness ? strange_laps_ + 1 : 0;
  last_lap_ = latest;
}

void PairedTimings::count(const Lap& lap, Size& size) {
  ++laps_here_;
  ++laps_;
  if (size.laps++ > 0) ++drift_laps_;
  size.pace_sum += lap.pace;
  size.mean_sum += lap.mean;
  size.counted += lap.counted;
  const double level = std::log(lap.mean);
  const double surprise = level - size.lap_level;
  size.lap_level += surprise / static_cast<double>(size.laps);
  squared_drift_ += surprise * (level - size.lap_level);
}

void PairedTimings::start_afresh() {
  for (const auto& [key, row] : profile_) {
    if (is_here(key)) steadied_rows_[key] = {};
  }
  sizes_.clear();
  pairs_.clear();
  last_lap_ = lap_before_change_ = std::nullopt;
  most_strange_laps_ *= kStrangeBackOff;
}

void PairedTimings::compare(const PastLap& before, const PastLap& after, bool replace) {
  const auto& [smaller, larger] =
      std::ranges::minmax(before, after, std::less(), &PastLap::local_bsz);
  Pair& pair = pairs_[{smaller.local_bsz, larger.local_bsz}];
  const bool cold = before.cold || after.cold;
  if (replace || (pair.cold && !cold)) pair.differences.clear();
  pair.cold = cold;
  if (pair.differences.size() == kRememberedDifferences)
    pair.differences.erase(pair.differences.begin());
  pair.differences.push_back(larger.log_pace - smaller.log_pace);
  reconcile();
}

// The levels that best agree with all pairs: least squares, by Gauss-Seidel sweeps.
void PairedTimings::reconcile() {
  struct Link {
    const Size* other;
    double difference;
    double weight;
  };
  std::map<std::int64_t, std::vector<Link>> links;
  for (const auto& [sizes, pair] : pairs_) {
    const Size& smaller = sizes_.at(sizes.first);
    const Size& larger = sizes_.at(sizes.second);
    const double difference = median(pair.differences) + larger.surcharge() - smaller.surcharge();
    const double weight = pair.cold ? kColdWeight : static_cast<double>(pair.differences.size());
    links[sizes.first].push_back({&larger, -difference, weight});
    links[sizes.second].push_back({&smaller, difference, weight});
  }
  for (int sweep = 0; sweep < kSweeps; ++sweep) {
    for (const auto& [local_bsz, its_links] : links) {
      Size& size = sizes_.at(local_bsz);
      double sum = kAnchorWeight * size.anchor;
      double weight = kAnchorWeight;
      for (const Link& link : its_links) {
        sum += link.weight * (link.other->level + link.difference);
        weight += link.weight;
      }
      size.level = sum / weight;
    }
  }
}

bool PairedTimings::is_here(const ProfileKey& key) const {
  return key.num_nodes == key_.num_nodes && key.num_replicas == key_.num_replicas;
}

ProfileTable PairedTimings::corrected_profile() const {
  ProfileTable table = steadied_rows_;
  table.insert(profile_.begin(), profile_.end());
  std::erase_if(table, [](const auto& entry) { return entry.second == ProfileRow(); });
  return table;
}

ProfileTable PairedTimings::steady() {
  reconcile();
  for (const auto& [local_bsz, size] : sizes_) {
    if (size.laps == 0) continue;
    steadied_rows_[{key_.num_nodes, key_.num_replicas, local_bsz}] =
        slowed(size.counted, std::exp(size.level) / mean_step(size.counted));
  }
  return corrected_profile();
}

std::map<std::int64_t, double> PairedTimings::doubts() const {
  if (!last_lap_ || laps_here_ < kSettledLaps) return {};
  const bool held = static_cast<double>(laps_here_) >= kHeldShare * static_cast<double>(laps_);
  const double drift = std::sqrt(squared_drift_ / static_cast<double>(drift_laps_));
  // A saved row may be from other machines.
  const double saved_drift = std::max(drift, kSavedDriftShare * std::abs(last_lap_->slowness));
  std::map<std::int64_t, double> doubts;
  for (const auto& [local_bsz, size] : sizes_) {
    if (local_bsz == key_.local_bsz) continue;
    const double deviation = size.laps == 0 ? saved_drift : drift;
    if (size.is_new_within(kColdLaps) && local_bsz > key_.local_bsz) {
      doubts[local_bsz] = kColdDoubt;
    } else if (held && deviation >= kSteadyDrift) {
      const int visits = std::clamp(size.visits, 1, kVisitsThatLessenDoubt);
      doubts[local_bsz] = std::expm1(kDoubtInDeviations * deviation / std::sqrt(visits));
    }
  }
  return doubts;
}

}  // namespace limber
