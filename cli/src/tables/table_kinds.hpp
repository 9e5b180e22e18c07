#pragma once

#include <map>
#include <string>
#include <string_view>

#include "limber/metrics/profile.hpp"

namespace limber::tables {

/// The logarithms of a configuration's step times.
struct LogMean {
  double sum = 0;
  double count = 0;
};

/// A column that the fit does not read, with the step times under each of its values.
struct WatchedColumn {
  std::string heading;
  std::map<std::string, std::map<ProfileKey, LogMean>> by_value;
  bool too_many_values = false;
};

/// What a heading is about: "gpu" for "GPU", "gpu_type" and "Chip" alike.
std::string subject_of(std::string_view heading);

/// Whether the heading and the values name different machines, models or settings.
bool is_named_as_group(const WatchedColumn& column);

/// Whether the times differ with the values at the same configurations.
bool is_timed_as_group(const WatchedColumn& column);

}  // namespace limber::tables
