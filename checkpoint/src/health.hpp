#pragma once

#include "folder.hpp"
#include "limber/checkpoint/internal/survey.hpp"

// The verdict on one checkpoint. Only what was read and found wrong is damage.
namespace limber::checkpoint {

/// Verifies every byte, and fills in the report's verdict. Returns the contents of a good one.
std::optional<FolderContents> examine(FileSystem& files, CheckpointReport& report,
                                      const std::function<bool(const std::string&)>& wanted);

/// Judges by the manifest and the files' lengths alone.
CheckpointHealth outline_health(FileSystem& files, const std::filesystem::path& folder);

}  // namespace limber::checkpoint
