#include "batch/lap_timer.hpp"

#include <algorithm>
#include <span>

namespace limber {
namespace {

constexpr double kShortestLapSeconds = 0.01;
// A few slow steps make a lap too.
constexpr std::size_t kSlowLegs = 4;
constexpr double kSlowLapSeconds = 10;
constexpr double kStallFactor = 3;

ProfileRow growth(const ProfileRow& before, const ProfileRow& after) {
  return {after.accum_count - before.accum_count,
          after.accum_step_time - before.accum_step_time,
          after.optim_count - before.optim_count,
          after.optim_step_time - before.optim_step_time,
          after.optim_sync_time - before.optim_sync_time,
          after.optim_update_time - before.optim_update_time,
          after.data_wait_time - before.data_wait_time,
          after.accum_step_time_sqr - before.accum_step_time_sqr,
          after.optim_step_time_sqr - before.optim_step_time_sqr};
}

double mean_wait(const ProfileRow& row) {
  return row.data_wait_time / static_cast<double>(row.accum_count + row.optim_count);
}

double mean_work(const ProfileRow& row) {
  return std::max(0.0, mean_step(row) - mean_wait(row));
}

}  // namespace

void LapTimer::begin(const ProfileRow& row) {
  seen_ = row;
  legs_done_ = 0;
  seconds_ = 0;
}

std::optional<Lap> LapTimer::read(const ProfileRow& row) {
  const ProfileRow leg = growth(seen_, row);
  const double seconds = leg.optim_step_time + leg.accum_step_time;
  if (leg.optim_count == 0 || seconds < kShortestLapSeconds / kLegs) return std::nullopt;
  seen_ = row;
  legs_[legs_done_++] = leg;
  seconds_ += seconds;
  const bool slow = legs_done_ >= kSlowLegs && seconds_ >= kSlowLapSeconds;
  if (legs_done_ < kLegs && !slow) return std::nullopt;
  return finish_lap();
}

// Waits for data all count, since prefetchers deliver in bursts.
Lap LapTimer::finish_lap() {
  const std::span legs = std::span(legs_).first(legs_done_);
  std::ranges::sort(legs, {}, mean_work);
  ProfileRow fastest;
  for (const ProfileRow& leg : legs.first(legs.size() - legs.size() / 4)) fastest += leg;
  ProfileRow whole;
  for (const ProfileRow& leg : legs) whole += leg;
  begin(seen_);

  const double pace = mean_work(fastest) + mean_wait(whole);
  const double excess = mean_work(whole) - mean_work(fastest);
  return is_stall(excess) ? Lap{pace, pace, fastest} : Lap{pace, pace + excess, whole};
}

// A save or a fit slows a few steps now and then. What slows some in every lap is the job's work.
bool LapTimer::is_stall(double excess) {
  excesses_[laps_++ % excesses_.size()] = excess;
  auto copy = excesses_;
  const std::span latest = std::span(copy).first(std::min(laps_, copy.size()));
  std::ranges::sort(latest);
  return excess > kStallFactor * latest[(latest.size() - 1) / 2];
}

double mean_step(const ProfileRow& row) {
  return row.optim_step_time / static_cast<double>(row.optim_count);
}

ProfileRow slowed(ProfileRow row, double factor) {
  for (double* sum : {&row.accum_step_time, &row.optim_step_time, &row.optim_sync_time,
                      &row.optim_update_time, &row.data_wait_time}) {
    *sum *= factor;
  }
  row.accum_step_time_sqr *= factor * factor;
  row.optim_step_time_sqr *= factor * factor;
  return row;
}

}  // namespace limber
