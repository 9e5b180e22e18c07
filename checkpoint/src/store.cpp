#include "limber/checkpoint/internal/store.hpp"

#include <algorithm>

#include "folder.hpp"
#include "layout.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/checkpoint/internal/manifest.hpp"

namespace limber {

using checkpoint::CheckpointId;
using checkpoint::Path;

namespace {

CheckpointHealth outline_health(FileSystem& files, const Path& folder) {
  try {
    checkpoint::check_folder_outline(files, folder);
    return CheckpointHealth::kGood;
  } catch (const NewerFormat&) {
    return CheckpointHealth::kNewerFormat;
  } catch (const Error&) {
    return CheckpointHealth::kDamaged;
  }
}

}  // namespace

/// One save's private folder inside its generation's, removed with the object.
///
/// It is created before the generation is checked, while a successor appears before it moves the
/// earlier generations away. So either the check fails or the successor takes this folder too.
class CheckpointStore::Workspace {
 public:
  explicit Workspace(CheckpointStore& store)
      : files_(*store.files_),
        path_(checkpoint::generation_folder(store.directory_, store.options_.generation) /
              checkpoint::unique_name("save")) {
    checkpoint::create_generation_folder(files_, store.directory_, store.options_.generation);
    files_.create_directory(checkpoint::checkpoints_folder(store.directory_));
    files_.create_directory(path_);
    try {
      checkpoint::require_current(files_, store.directory_, store.options_.generation);
    } catch (const Error&) {
      files_.discard(path_);
      throw;
    }
  }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() { files_.discard(path_); }

  [[nodiscard]] const Path& path() const { return path_; }

 private:
  FileSystem& files_;
  Path path_;
};

CheckpointStore::CheckpointStore(const Path& job_directory, StoreOptions options, Logger logger,
                                 FileSystem& files)
    : directory_(std::filesystem::absolute(job_directory)),
      options_(options),
      logger_(std::move(logger)),
      files_(&files) {
  require(options.keep >= 1, "checkpoint.keep", options.keep, "be at least 1");
}

void CheckpointStore::check_writable() {
  try {
    const Workspace workspace(*this);
    const Path draft = workspace.path() / "probe";
    files_->create(draft)->append("probe");
    // A save also needs to rename into checkpoints/, which another owner or mount would prevent.
    const Path published =
        checkpoint::checkpoints_folder(directory_) / ("." + workspace.path().filename().string());
    std::ignore = files_->rename(draft, published);
    files_->discard(published);
  } catch (const Error& error) {
    checkpoint::require_current(*files_, directory_, options_.generation);
    throw Error(
        fmt::format("the job directory {} is not writable: {}", directory_.string(), error.what()));
  }
}

std::optional<Snapshot> CheckpointStore::load_newest() {
  CheckpointSurvey survey = survey_checkpoints(directory_, {}, *files_);
  for (const CheckpointReport& report : survey.checkpoints) {
    if (report.health != CheckpointHealth::kDamaged) continue;
    logger_.warn("skipping the damaged checkpoint {}: {}", report.path.string(), report.problem);
    damaged_.insert(report.path);
  }
  if (!survey.refusal.empty()) throw Error(survey.refusal);
  return std::move(survey.newest);
}

Path CheckpointStore::save(const Snapshot& snapshot, const PieceSource& more) {
  require(snapshot.step >= 0, "a checkpoint's step", snapshot.step, "be at least 0");
  require(snapshot.epoch >= 0, "a checkpoint's epoch", snapshot.epoch, "be at least 0");
  try {
    return commit(snapshot, more);
  } catch (const Error& error) {
    checkpoint::require_current(*files_, directory_, options_.generation);
    throw Error(
        fmt::format("the checkpoint of step {} was not saved: {}", snapshot.step, error.what()));
  }
}

Path CheckpointStore::commit(const Snapshot& snapshot, const PieceSource& more) {
  const Workspace workspace(*this);
  const Path folder = checkpoint::checkpoints_folder(directory_);
  const std::vector<CheckpointId> existing = checkpoint::list_checkpoints(*files_, directory_);
  if (existing.empty()) files_->sync_directory(directory_);  // checkpoints/ itself may be new

  CheckpointId id{.generation = options_.generation, .step = snapshot.step};
  for (const CheckpointId& other : existing) {
    if (other.generation == id.generation && other.step == id.step) {
      id.serial = std::max(id.serial, other.serial + 1);
    }
  }
  const Path draft = workspace.path() / "draft";
  checkpoint::write_folder(*files_, draft, snapshot, more);
  while (!files_->rename(draft, folder / id.name())) ++id.serial;
  files_->sync_directory(folder);

  Path saved = folder / id.name();
  try {
    prune(saved, workspace.path(), snapshot.last_finite_step);
  } catch (const Error& error) {
    checkpoint::require_current(*files_, directory_, options_.generation);
    logger_.warn("old checkpoints were not pruned: {}", error.what());
  }
  return saved;
}

std::optional<std::int64_t> CheckpointStore::fall_back(std::int64_t last_finite_step) {
  checkpoint::require_current(*files_, directory_, options_.generation);
  const Path folder = checkpoint::checkpoints_folder(directory_);
  const std::vector<CheckpointId> all = checkpoint::list_checkpoints(*files_, directory_);
  const auto sound = std::ranges::find_if(all, [&](const CheckpointId& id) {
    return id.step < last_finite_step && health_of(folder / id.name()) == CheckpointHealth::kGood;
  });
  if (sound == all.end()) return std::nullopt;
  for (const CheckpointId& id : std::span(all.begin(), sound)) {
    std::ignore = files_->rename(folder / id.name(), folder / ("suspect-" + id.name()));
  }
  files_->sync_directory(folder);
  return sound->step;
}

CheckpointHealth CheckpointStore::health_of(const Path& checkpoint) const {
  return damaged_.contains(checkpoint) ? CheckpointHealth::kDamaged
                                       : outline_health(*files_, checkpoint);
}

// Only what is older than `saved` goes. That one is known to be good, so savers that prune at the
// same time, or beside unnoticed damage, always leave a good checkpoint.
void CheckpointStore::prune(const Path& saved, const Path& trash, std::int64_t last_finite_step) {
  int kept = 0;
  bool older = false;
  bool kept_sound = false;
  for (const CheckpointId& id : checkpoint::list_checkpoints(*files_, directory_)) {
    const Path path = saved.parent_path() / id.name();
    if (path == saved) {
      older = true;
      ++kept;
      kept_sound = kept_sound || id.step < last_finite_step;
      continue;
    }
    const CheckpointHealth health = health_of(path);
    const bool sound = health == CheckpointHealth::kGood && id.step < last_finite_step;
    if (!older || kept < options_.keep || (sound && !kept_sound)) {
      kept_sound = kept_sound || sound;
      if (health == CheckpointHealth::kGood) ++kept;
    } else if (health != CheckpointHealth::kNewerFormat) {
      try {
        std::ignore = files_->rename(path, trash / id.name());
      } catch (const Error&) {
        if (files_->exists(path)) throw;  // Otherwise another saver pruned it first.
      }
    }
  }
}

}  // namespace limber
