#pragma once

#include <functional>

#include "limber/base/internal/file_system.hpp"
#include "limber/checkpoint/internal/snapshot.hpp"

// The files of one checkpoint. Readers throw NewerFormat, the file system's
// error, or an Error that describes the damage.
namespace limber::checkpoint {

/// Creates `folder` and makes its contents durable.
void write_folder(FileSystem& files, const std::filesystem::path& folder, const Snapshot& snapshot,
                  const PieceSource& more = {});

struct FolderContents {
  Snapshot snapshot;               ///< With the wanted states only.
  std::uint64_t bytes = 0;         ///< Of all states.
  std::vector<std::string> names;  ///< Of all states.
  std::int64_t last_finite_step = 0;
};

/// Verifies every byte. States that are not wanted pass through a small buffer.
FolderContents read_folder(FileSystem& files, const std::filesystem::path& folder,
                           const std::function<bool(const std::string&)>& wanted);

/// Verifies the manifest and the files' lengths, without reading the states.
void check_folder_outline(FileSystem& files, const std::filesystem::path& folder);

/// Whether the files of a checkpoint are there, whatever they hold.
bool has_checkpoint_files(FileSystem& files, const std::filesystem::path& folder);

}  // namespace limber::checkpoint
