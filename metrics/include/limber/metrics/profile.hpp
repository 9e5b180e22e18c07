#pragma once

#include <compare>
#include <cstdint>
#include <map>

namespace limber {

/// What a step's time depends on.
struct ProfileKey {
  int num_nodes = 1;
  int num_replicas = 1;
  std::int64_t local_bsz = 1;  ///< The largest micro-batch planned for a replica.

  friend auto operator<=>(const ProfileKey&, const ProfileKey&) = default;
};

/// The steps timed under one key. Times are sums, in seconds.
///
/// An accumulation step computes a micro-batch and does not synchronise. An optimizer step also
/// reduces and updates. Both include waiting for data.
struct ProfileRow {
  std::int64_t accum_count = 0;
  double accum_step_time = 0;
  std::int64_t optim_count = 0;
  double optim_step_time = 0;
  double optim_sync_time = 0;  ///< The part of optim_step_time spent in the reduction.

  double optim_update_time = 0;    ///< The part of optim_step_time after the reduction.
  double data_wait_time = 0;       ///< The part of both kinds of step spent waiting for data.
  double accum_step_time_sqr = 0;  ///< Sums of squared step times, which give the spread.
  double optim_step_time_sqr = 0;

  ProfileRow& operator+=(const ProfileRow& other);
  friend bool operator==(const ProfileRow&, const ProfileRow&) = default;
};

using ProfileTable = std::map<ProfileKey, ProfileRow>;

}  // namespace limber
