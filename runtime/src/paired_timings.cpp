#include "paired_timings.hpp"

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
constexpr double kDoubtInDeviations = 1.5;
constexpr int kVisitsThatLessenDoubt = 4;
constexpr std::int64_t kSettledLaps = 3;
// A size is kept for this share of the launch so far, so that trials become ever rarer.
constexpr double kHeldShare = 1.0 / 3;

// Half or twice the speed, for long, is more than drift: a congested network, or other machines.
constexpr double kStrangeSlowness = std::numbers::ln2;
constexpr std::int64_t kMostStrangeLaps = 8;

double mean_step(const ProfileRow& row) {
  return row.optim_step_time / static_cast<double>(row.optim_count);
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[values.size() / 2] + values[(values.size() - 1) / 2]) / 2;
}

}  // namespace

bool PairedTimings::Size::is_cold() const {
  return !saved && visits == 1 && laps <= kColdLaps;
}

PairedTimings::PairedTimings(const ProfileTable& profile, int num_nodes, int num_replicas)
    : profile_(profile), key_{num_nodes, num_replicas, 0} {
  for (const auto& [key, row] : profile) {
    if (key.num_nodes != num_nodes || key.num_replicas != num_replicas) continue;
    if (row.optim_count <= 0 || row.optim_step_time <= 0) continue;
    const double pace = std::log(mean_step(row));
    sizes_[key.local_bsz] = {.anchor = pace, .steady_pace = pace, .saved = true};
  }
}

void PairedTimings::observe(std::int64_t local_bsz) {
  const bool changed = std::exchange(key_.local_bsz, local_bsz) != local_bsz;
  const auto row = profile_.find(key_);
  if (changed) {
    timer_ = row == profile_.end() ? LapTimer() : LapTimer(row->second);
    laps_here_ = 0;
    if (const auto size = sizes_.find(local_bsz); size != sizes_.end()) ++size->second.visits;
  } else if (row != profile_.end()) {
    if (const std::optional<Lap> lap = timer_.read(row->second)) add(*lap);
  }
}

void PairedTimings::add(const Lap& lap) {
  if (lap.pace <= 0 || lap.unstalled.optim_step_time <= 0) return;
  const double pace = std::log(lap.pace);
  strange_laps_ = std::abs(slowness()) > kStrangeSlowness ? strange_laps_ + 1 : 0;
  if (strange_laps_ == kMostStrangeLaps) start_afresh();
  const Size fresh{.anchor = pace - slowness(), .steady_pace = pace - slowness(), .visits = 1};
  Size& size = sizes_.try_emplace(key_.local_bsz, fresh).first->second;
  ++laps_here_;
  ++laps_;
  size.unstalled += lap.unstalled;
  const double surprise = pace - size.mean_pace;
  size.mean_pace += surprise / static_cast<double>(++size.laps);
  squared_drift_ += surprise * (pace - size.mean_pace);

  const LastLap latest{key_.local_bsz, pace, size.is_cold()};
  const std::optional<LastLap> before = std::exchange(last_lap_, latest);
  if (before && before->local_bsz != latest.local_bsz) compare(*before, latest);
}

void PairedTimings::start_afresh() {
  sizes_.clear();
  pairs_.clear();
  last_lap_.reset();
  laps_ = laps_here_ = strange_laps_ = 0;
  squared_drift_ = 0;
  started_afresh_ = true;
}

void PairedTimings::compare(const LastLap& before, const LastLap& after) {
  const auto& [smaller, larger] =
      std::ranges::minmax(before, after, std::less(), &LastLap::local_bsz);
  Pair& pair = pairs_[{smaller.local_bsz, larger.local_bsz}];
  const bool cold = before.cold || after.cold;
  if (pair.cold && !cold) pair.differences.clear();
  pair.cold = cold;
  if (pair.differences.size() == kRememberedDifferences)
    pair.differences.erase(pair.differences.begin());
  pair.differences.push_back(larger.pace - smaller.pace);
  reconcile();
}

// The paces that best agree with all pairs: least squares, by Gauss-Seidel sweeps.
void PairedTimings::reconcile() {
  struct Link {
    const Size* other;
    double difference;
    double weight;
  };
  std::map<std::int64_t, std::vector<Link>> links;
  for (const auto& [sizes, pair] : pairs_) {
    const double difference = median(pair.differences);
    const double weight = pair.cold ? kColdWeight : static_cast<double>(pair.differences.size());
    links[sizes.first].push_back({&sizes_.at(sizes.second), -difference, weight});
    links[sizes.second].push_back({&sizes_.at(sizes.first), difference, weight});
  }
  for (int sweep = 0; sweep < kSweeps; ++sweep) {
    for (const auto& [local_bsz, its_links] : links) {
      Size& size = sizes_.at(local_bsz);
      double sum = kAnchorWeight * size.anchor;
      double weight = kAnchorWeight;
      for (const Link& link : its_links) {
        sum += link.weight * (link.other->steady_pace + link.difference);
        weight += link.weight;
      }
      size.steady_pace = sum / weight;
    }
  }
}

ProfileTable PairedTimings::steadied() const {
  ProfileTable table = profile_;
  std::erase_if(table, [this](const auto& row) {
    return started_afresh_ && row.first.num_nodes == key_.num_nodes &&
           row.first.num_replicas == key_.num_replicas && !sizes_.contains(row.first.local_bsz);
  });
  for (const auto& [local_bsz, size] : sizes_) {
    ProfileRow& row = table.at({key_.num_nodes, key_.num_replicas, local_bsz});
    if (size.laps > 0) row = size.unstalled;
    row = slowed(row, std::exp(size.steady_pace) / mean_step(row));
  }
  return table;
}

// Of the last lap, against the speed that the steady paces stand for.
double PairedTimings::slowness() const {
  return last_lap_ ? last_lap_->pace - sizes_.at(last_lap_->local_bsz).steady_pace : 0;
}

// The deviation among laps of the same size.
double PairedTimings::drift() const {
  const auto timed =
      std::ranges::count_if(sizes_, [](const auto& entry) { return entry.second.laps > 0; });
  return laps_ > timed ? std::sqrt(squared_drift_ / static_cast<double>(laps_ - timed)) : 0;
}

std::map<std::int64_t, double> PairedTimings::doubts() const {
  if (laps_here_ < kSettledLaps) return {};
  const bool held = static_cast<double>(laps_here_) >= kHeldShare * static_cast<double>(laps_);
  std::map<std::int64_t, double> doubts;
  for (const auto& [local_bsz, size] : sizes_) {
    if (local_bsz == key_.local_bsz) continue;
    // A saved row may be from other machines.
    const double deviation = std::max(drift(), size.laps == 0 ? std::abs(slowness()) / 2 : 0);
    if (size.is_cold() && local_bsz > key_.local_bsz) {
      doubts[local_bsz] = kColdDoubt;
    } else if (held && deviation >= kSteadyDrift) {
      const int visits = std::clamp(size.visits, 1, kVisitsThatLessenDoubt);
      doubts[local_bsz] = std::expm1(kDoubtInDeviations * deviation / std::sqrt(visits));
    }
  }
  return doubts;
}

}  // namespace limber
