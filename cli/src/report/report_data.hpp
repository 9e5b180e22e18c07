#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "limber/fit/fit.hpp"
#include "limber/fit/goodput.hpp"
#include "limber/metrics/internal/history.hpp"
#include "limber/runtime/internal/job_record.hpp"

namespace limber::cli {

/// One use of the job's time, as rank 0 saw it.
struct TimeShare {
  enum class Kind { kStep, kBetweenSteps, kRestart };

  std::string label;
  std::string advice;  ///< For when it is the largest.
  Kind kind = Kind::kStep;
  double seconds = 0;
};

/// All that the report shows. Any part may be missing from a young or damaged job.
struct ReportData {
  std::string name;
  std::vector<LaunchHistory> launches;
  std::vector<TimeShare> time;
  double total_seconds = 0;
  std::optional<int> straggler;  ///< In the latest launch.
  std::optional<JobRecord> record;
  std::optional<FitResult> fit;
  std::optional<ScalingPlan> scaling;
  std::string scaled_loader;
  std::vector<std::string> notes;
};

/// Changes nothing, and works while the job runs.
ReportData gather_report(const std::filesystem::path& job_directory);

std::string describe_bottleneck(const ReportData& data);

/// When a launch was last heard from.
double end_of(const LaunchHistory& launch);

}  // namespace limber::cli
