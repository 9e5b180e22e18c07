#include "batch/irregular_time.hpp"

#include <algorithm>
#include <cmath>
#include <ranges>

namespace limber {
namespace {

constexpr int kShares = 32;

double steps_of(const ProfileRow& row) {
  return static_cast<double>(row.optim_count);
}

double samples_of(const ProfileKey& key, const ProfileRow& row) {
  return static_cast<double>(row.optim_count + row.accum_count) *
         static_cast<double>(key.local_bsz);
}

struct Totals {
  double steps = 0;
  double samples = 0;
  double seconds = 0;
  double burst = 0;  // the typical one's seconds
};

// The likeliest share of the time that comes with steps, and not with samples, if it comes in
// bursts at random.
double share_of_steps(const ProfileTable& booked, const Totals& all) {
  const auto log_odds = [&](int shares) {
    const double share = static_cast<double>(shares) / kShares;
    double sum = std::log(share);  // the prior: trainers mostly count in steps
    for (const auto& [key, row] : booked) {
      if (row.optim_step_time <= 0) continue;
      const double expected =
          std::lerp(samples_of(key, row) / all.samples, steps_of(row) / all.steps, share);
      sum += row.optim_step_time / all.burst * std::log(expected);
    }
    return sum;
  };
  return static_cast<double>(std::ranges::max(std::views::iota(1, kShares + 1), {}, log_odds)) /
         kShares;
}

}  // namespace

void book_irregular_time(CostRecord& record, const ProfileKey& key, std::int64_t steps,
                         std::int64_t micro_batches, double seconds) {
  if (seconds > record.longest_burst) std::swap(seconds, record.longest_burst);
  record.irregular_rows[key] += {.accum_count = steps * (micro_batches - 1),
                                 .optim_count = steps,
                                 .optim_step_time = seconds,
                                 .optim_step_time_sqr = seconds * seconds};
}

ProfileTable with_irregular_time(ProfileTable rows, const ProfileTable& booked) {
  Totals all;
  double squares = 0;
  for (const auto& [key, row] : booked) {
    all.steps += steps_of(row);
    all.samples += samples_of(key, row);
    all.seconds += row.optim_step_time;
    squares += row.optim_step_time_sqr;
  }
  if (all.seconds <= 0) return rows;
  all.burst = squares / all.seconds;

  const double share = share_of_steps(booked, all);
  const double per_step = share * all.seconds / all.steps;
  const double per_sample = (1 - share) * all.seconds / all.samples;
  for (auto& [key, row] : rows) {
    const double per_micro_batch = per_sample * static_cast<double>(key.local_bsz);
    row.accum_step_time += per_micro_batch * static_cast<double>(row.accum_count);
    row.optim_step_time += (per_micro_batch + per_step) * steps_of(row);
    row.optim_update_time += per_step * steps_of(row);
  }
  return rows;
}

}  // namespace limber
