#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "limber/metrics/internal/activity.hpp"

// A job's history is one file of JSON lines per launch, in this folder of the job directory: a
// line about the launch, then a line per point. Times are seconds since 1970.

namespace limber {

inline constexpr std::string_view kHistoryFolder = "metrics";
/// In that folder: the job's record of a few seconds ago, since checkpoints may be far apart.
inline constexpr std::string_view kRecentRecordFile = "recent.json";

struct Scalar {
  std::int64_t step = 0;
  double value = 0;
};

/// Rank 0's view of the steps since the point before.
struct Point {
  double time = 0;
  std::int64_t step = 0;
  std::map<std::string, double> values;   ///< Limber's; none if there was no step.
  std::map<std::string, Scalar> scalars;  ///< The trainer's.
  PerActivity<double> seconds{};          ///< Since the launch.
  std::optional<int> straggler;           ///< A rank that was named since the point before.
  std::optional<int> exit_code;           ///< In the last point of a launch that was not killed.
};

struct LaunchHistory {
  double time = 0;
  std::int64_t step = 0;  ///< That it resumed after.
  int replicas = 1;
  int nodes = 1;
  std::vector<Point> points;
  bool live = false;       ///< Its ranks changed without a restart.
  std::string boot_id;     ///< Names a steady clock, which no one sets. Empty if there is none.
  double steady_time = 0;  ///< `time` by that clock.
};

std::filesystem::path history_file(const std::filesystem::path& job_directory,
                                   std::uint64_t generation);
/// The first line, which leaves out the points.
std::string encode_launch_line(const LaunchHistory& launch);
std::string encode_point_line(const Point& point);

/// The launches in order. Damaged lines are left out with a note; a last line that is still being
/// written, without one.
std::vector<LaunchHistory> read_history(const std::filesystem::path& job_directory,
                                        std::vector<std::string>& notes);

/// One launch with only its last few points, however long it ran. Nothing if it has no history.
std::optional<LaunchHistory> read_end_of_launch(const std::filesystem::path& job_directory,
                                                std::uint64_t generation);

}  // namespace limber
