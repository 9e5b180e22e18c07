#pragma once

#include <compare>

#include "limber/base/internal/file_system.hpp"

// Where things are in a job directory.
namespace limber::checkpoint {

using Path = std::filesystem::path;

/// A checkpoint's place in history, which its folder's name spells out. The step outranks the
/// moment of publication, because a slow background save may finish after a later step's rescue.
struct CheckpointId {
  std::uint64_t generation = 0;
  std::int64_t step = 0;
  std::uint64_t serial = 0;  ///< Counts saves of the same step.

  [[nodiscard]] std::string name() const;
  friend auto operator<=>(const CheckpointId&, const CheckpointId&) = default;
};

Path checkpoints_folder(const Path& job_directory);
Path lease_folder(const Path& job_directory);

/// Holds all that belongs to a generation, its gates included. A successor moves it away.
Path generation_folder(const Path& job_directory, std::uint64_t generation);

/// In a generation's folder: its saves that are under way, and the earlier generations' folders.
inline constexpr std::string_view kWorkspacePrefix = "save";
inline constexpr std::string_view kRetiredFolder = "retired";
/// Begins the name of whatever is on its way to being deleted.
inline constexpr std::string_view kTrashPrefix = ".trash";

/// Exists once the generation's ranks have lost a peer and are saving before they exit.
Path rescue_folder(const Path& job_directory, std::uint64_t generation);
/// Holds the step of that save, once it is durable.
Path rescued_step_file(const Path& job_directory, std::uint64_t generation);

/// Newest first. Other names in the folder are not Limber's and are left out.
std::vector<CheckpointId> list_checkpoints(FileSystem& files, const Path& job_directory);
std::vector<CheckpointId> list_checkpoints_in(FileSystem& files, const Path& folder);
std::vector<std::uint64_t> list_generations(FileSystem& files, const Path& job_directory);

/// The highest that holds a lease or wrote a checkpoint; 0 if there is none.
std::uint64_t latest_generation(FileSystem& files, const Path& job_directory);

/// Throws LeaseLost if a later generation exists.
void require_current(FileSystem& files, const Path& job_directory, std::uint64_t generation);

/// Creates it and its parents if need be. Throws LeaseLost if a later generation exists.
void create_generation_folder(FileSystem& files, const Path& job_directory,
                              std::uint64_t generation);

/// `prefix` and random digits that no other process, on any host, will choose.
std::string unique_name(std::string_view prefix);

}  // namespace limber::checkpoint
