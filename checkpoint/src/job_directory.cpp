#include "limber/checkpoint/internal/job_directory.hpp"

#include <fcntl.h>

#include "folder.hpp"
#include "layout.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/base/internal/fresh_look.hpp"

namespace limber {
namespace {

namespace fs = std::filesystem;
using checkpoint::Path;

/// Nothing else is a job's checkpoints/, since people also keep whole jobs in folders of that name.
bool is_checkpoints_of_a_job(FileSystem& files, const Path& folder) {
  const Path job = folder.parent_path();
  return folder == checkpoint::checkpoints_folder(job) &&
         (!checkpoint::list_checkpoints(files, job).empty() ||
          !checkpoint::list_generations(files, job).empty());
}

/// What is wrong with `path` as a job directory, or nothing.
std::string misuse_of(const Path& path) {
  FileSystem& files = FileSystem::real();
  if (!checkpoint::list_checkpoints(files, path).empty()) return {};
  for (Path folder = path; folder.has_relative_path(); folder = folder.parent_path()) {
    if (is_checkpoints_of_a_job(files, folder)) {
      return fmt::format(
          "lies in a job's checkpoints; give the job directory, {}, instead. To go back to an "
          "older checkpoint, move the newer ones away",
          folder.parent_path().string());
    }
  }
  if (files.exists(checkpoint::checkpoints_folder(path))) return {};
  if (checkpoint::has_checkpoint_files(files, path)) {
    return "is one checkpoint, not a job directory; copy it, under its original name, into the "
           "checkpoints/ of a new directory, and give that";
  }
  if (!checkpoint::list_checkpoints_in(files, path).empty()) {
    return "is a folder of checkpoints, not a job directory; make it the checkpoints/ of a new "
           "directory, and give that";
  }
  return {};
}

}  // namespace

void require_outside_checkpoints(std::string_view field, const Path& path) {
  std::error_code unreachable;
  const Path resolved = fs::weakly_canonical(fs::absolute(path, unreachable), unreachable);
  if (path.empty() || unreachable) return;
  std::string misuse;
  try {
    misuse = misuse_of(resolved);
  } catch (const Error&) {
    return;  // Using the directory will say why it cannot be read.
  }
  if (!misuse.empty()) {
    throw UsageError(fmt::format("{} is \"{}\", which {}", field, path.string(), misuse));
  }
}

JobDirectory::JobDirectory(const Path& path)
    : given_path_(fs::absolute(path)),
      handle_(std::make_shared<Descriptor>(open_afresh(path, O_PATH))) {}

Path JobDirectory::find() const {
  if (!*handle_) return given_path_;
  refresh_name(given_path_);
  const Path link = fmt::format("/proc/self/fd/{}", handle_->get());
  std::error_code error;
  if (fs::equivalent(given_path_, link, error)) return given_path_;
  if (Path moved = fs::read_symlink(link, error); fs::equivalent(moved, link, error)) return moved;
  // It may have been mounted anew, or the disk may not be answering.
  return fs::status(given_path_, error).type() == fs::file_type::not_found ? Path() : given_path_;
}

Path JobDirectory::locate() const {
  Path path = find();
  if (!path.empty()) return path;
  throw Error(
      fmt::format("the job directory {} was deleted or moved out of reach while the job ran, so "
                  "nothing more can be saved; if it was moved, start the job again with its new "
                  "path as --dir or LIMBER_DIR",
                  given_path_.string()));
}

bool JobDirectory::in_place() const {
  return find() == given_path_;
}

void JobDirectory::require_in_place() const {
  const Path path = locate();
  if (path == given_path_) return;
  throw Error(
      fmt::format("the job directory {} was moved to {} while the job ran, and its checkpoints "
                  "went with it; start the job again with the new path as --dir or LIMBER_DIR",
                  given_path_.string(), path.string()));
}

}  // namespace limber
