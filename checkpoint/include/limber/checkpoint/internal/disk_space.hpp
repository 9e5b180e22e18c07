#pragma once

#include <cstdint>

#include "limber/base/internal/file_system.hpp"
#include "limber/base/internal/logger.hpp"

// Making room on a full disk. The newest good checkpoint always stays, and so does the newest good
// one from before the last finite step. Both are wholly verified before another is deleted.
namespace limber {

struct RoomRequest {
  std::filesystem::path job_directory;
  /// The generation that asks, so that a takeover fences it. 0 before there is a lease.
  std::uint64_t generation = 0;
  /// If it is later than the one that the newest good checkpoint has recorded.
  std::int64_t last_finite_step = 0;
};

/// Deletes what killed saves left or, if there is nothing, one checkpoint. False if nothing can go.
bool free_some_space(FileSystem& files, const RoomRequest& request, const Logger& logger);

/// Frees what it can until the small files of a launch fit. Reports no failure.
void make_room_to_start(const std::filesystem::path& job_directory, const Logger& logger);

}  // namespace limber
