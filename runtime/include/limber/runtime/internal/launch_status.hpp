#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "limber/runtime/settings.hpp"

namespace limber {

/// What rank 0, or a `limber run`, says of itself with each renewal of its lease.
struct LaunchStatus {
  std::optional<std::int64_t> step;  ///< Once the checkpoint has been read.
  int replicas = 1;
  std::optional<int> nodes;
  std::optional<double> samples_per_second;
  std::optional<double> seconds_left;
  std::optional<int> exit_code;
  /// Of silence, after which it counts as lost.
  double patience_seconds = Settings().timeout.heartbeat;
  /// Of a `limber run` that has ended: the job's last generation by then.
  std::uint64_t job_generation = 0;
};

std::string encode_launch_status(const LaunchStatus& status);
/// Nothing if it is empty or damaged.
std::optional<LaunchStatus> decode_launch_status(const std::string& text);

/// The code with which this process must exit after `limber stop`, so that whatever has started it
/// does not start it again. Throws a UsageError for a bad LIMBER_STOP_CODE.
int exit_code_after_stop_order();

}  // namespace limber
