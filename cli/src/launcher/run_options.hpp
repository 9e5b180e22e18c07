#pragma once

#include <optional>
#include <string>
#include <vector>

namespace limber::cli {

/// Two pipes a rank then fit the usual limit of 1,024 descriptors.
inline constexpr int kMaxLocalReplicas = 500;

/// The options of `limber run`. Times are in seconds.
struct RunOptions {
  int replicas = 1;
  std::optional<int> min_replicas;
  std::optional<int> max_replicas;
  std::string directory;
  std::vector<std::string> command;
  int max_restarts = 0;
  int max_stalled_restarts = 6;
  double grace = 120;
  double stop_timeout = 3600;
  double freeze_timeout = 60;
};

}  // namespace limber::cli
