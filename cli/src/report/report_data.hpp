#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "limber/fit/fit.hpp"
#include "limber/fit/goodput.hpp"
#include "limber/runtime/internal/job_record.hpp"
#include "timeline.hpp"

namespace limber::cli {

/// All that the report shows. Any part may be missing from a young or damaged job.
struct ReportData {
  std::string name;
  std::string state;      ///< As `limber status` has it; empty if no job has run.
  std::int64_t step = 0;  ///< Where the curves end.
  Timeline timeline;
  std::vector<TimeShare> time;
  std::optional<int> straggler;  ///< In the latest launch.
  std::optional<JobRecord> record;
  std::optional<FitResult> fit;
  std::optional<ScalingPlan> scaling;
  std::string scaled_loader;
  std::vector<std::string> notes;
};

/// Changes nothing, and works while the jobs run. Each is named by as much of its path as it takes.
std::vector<ReportData> gather_reports(const std::vector<std::filesystem::path>& job_directories);

std::string describe_bottleneck(const ReportData& data);

}  // namespace limber::cli
