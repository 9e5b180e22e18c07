#pragma once

#include <filesystem>

#include "limber/base/internal/logger.hpp"
#include "limber/collective/internal/control_plane.hpp"
#include "limber/runtime/internal/job_record.hpp"
#include "limber/runtime/settings.hpp"

namespace limber {

/// What nearly every part of a rank needs. It lives as long as the group.
struct JobContext {
  const Settings& settings;
  const std::filesystem::path& directory;  ///< Empty if nothing is saved.
  ControlPlane& plane;
  JobRecord& record;
  Logger log;
  Logger job_log;          ///< Silent except on rank 0: for what every rank would say.
  bool regrouped = false;  ///< The group has followed another without a restart.
};

}  // namespace limber
