#include "limber/checkpoint/internal/store.hpp"

#include <algorithm>

#include "claim.hpp"
#include "folder.hpp"
#include "gate.hpp"
#include "health.hpp"
#include "layout.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/base/internal/system_error.hpp"
#include "limber/checkpoint/internal/disk_space.hpp"

namespace limber {

using checkpoint::CheckpointId;
using checkpoint::Path;

namespace {

/// Tells a save that is under way from the leftovers of a killed one. Without the lock, a full disk
/// may make another saver take the folder away, which only fails this save.
std::optional<FileLock> try_mark_in_use(const Path& workspace) {
  try {
    return checkpoint::lock_folder(workspace);
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

/// One save's private folder inside its generation's, removed with the object.
///
/// Its gate is created before the generation is checked, while a successor appears before it closes
/// the earlier generations' gates. So either the check fails or the successor closes this one too.
class CheckpointStore::Workspace {
 public:
  Workspace(CheckpointStore& store, const Path& directory)
      : files_(*store.files_),
        path_(checkpoint::generation_folder(directory, store.options_.generation) /
              checkpoint::unique_name(checkpoint::kWorkspacePrefix)) {
    checkpoint::create_generation_folder(files_, directory, store.options_.generation);
    files_.create_directory(checkpoint::checkpoints_folder(directory));
    files_.create_directory(path_);
    try {
      files_.create_directory(gate());
      checkpoint::require_current(files_, directory, store.options_.generation);
    } catch (const Error&) {
      files_.discard(path_);
      throw;
    }
    in_use_ = try_mark_in_use(path_);
  }
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;
  ~Workspace() {
    in_use_.reset();  // NFS cannot remove a folder with an open file
    files_.discard(path_);
  }

  [[nodiscard]] std::string name() const { return path_.filename(); }
  [[nodiscard]] Path gate() const { return checkpoint::gate_in(path_); }

 private:
  FileSystem& files_;
  Path path_;
  std::optional<FileLock> in_use_;
};

CheckpointStore::CheckpointStore(const Path& job_directory, StoreOptions options, Logger logger,
                                 FileSystem& files)
    : directory_(job_directory), options_(options), logger_(std::move(logger)), files_(&files) {
  require(options.keep >= 1, "checkpoint.keep", options.keep, "be at least 1");
}

void CheckpointStore::check_writable() {
  while (true) {
    const Path directory = directory_.locate();
    try {
      const Workspace workspace(*this, directory);
      const Path draft = workspace.gate() / "probe";
      files_->create(draft)->append("probe");
      // A save also needs to rename into checkpoints/, which another owner or mount would prevent.
      const Path published = checkpoint::checkpoints_folder(directory) / ("." + workspace.name());
      std::ignore = files_->rename(draft, published);
      files_->discard(published);
      return;
    } catch (const Error& error) {
      if (recover_from(error, directory, 0)) continue;
      throw Error(fmt::format("the job directory {} is not writable: {}", directory.string(),
                              error.what()));
    }
  }
}

std::optional<Snapshot> CheckpointStore::load_newest() {
  CheckpointSurvey survey = survey_checkpoints(directory_.locate(), {}, *files_);
  for (const CheckpointReport& report : survey.checkpoints) {
    if (report.health != CheckpointHealth::kDamaged) continue;
    logger_.warn("skipping the damaged checkpoint {}: {}", report.path.string(), report.problem);
    damaged_.insert(report.path.filename());
  }
  if (!survey.refusal.empty()) throw Error(survey.refusal);
  return std::move(survey.newest);
}

Path CheckpointStore::save(const Snapshot& snapshot, const PieceSource& more) {
  require(snapshot.step >= 0, "a checkpoint's step", snapshot.step, "be at least 0");
  require(snapshot.epoch >= 0, "a checkpoint's epoch", snapshot.epoch, "be at least 0");
  bool streamed = false;
  const PieceSource watched = [&] {
    auto piece = more ? more() : std::nullopt;
    streamed = streamed || piece.has_value();
    return piece;
  };
  while (true) {
    const Path directory = directory_.locate();
    if (directory != directory_.given_path()) {
      logger_.warn("the job directory {} was moved, so step {} is saved in {}",
                   directory_.given_path().string(), snapshot.step, directory.string());
    }
    try {
      return commit(directory, snapshot, watched);
    } catch (const Error& error) {
      const std::string message =
          fmt::format("the checkpoint of step {} was not saved: {}", snapshot.step, error.what());
      if (!recover_from(error, directory, snapshot.last_finite_step)) throw Error(message);
      if (streamed) throw StreamAgain(message);
    }
  }
}

bool CheckpointStore::recover_from(const Error& error, const Path& directory,
                                   std::int64_t last_finite_step) {
  if (directory_.locate() != directory) return true;
  checkpoint::require_current(*files_, directory, options_.generation);
  return is_out_of_space(error) &&
         free_some_space(*files_, {directory, options_.generation, last_finite_step}, logger_);
}

Path CheckpointStore::commit(const Path& directory, const Snapshot& snapshot,
                             const PieceSource& more) {
  const Workspace workspace(*this, directory);
  const Path folder = checkpoint::checkpoints_folder(directory);
  const std::vector<CheckpointId> existing = checkpoint::list_checkpoints(*files_, directory);
  if (existing.empty()) files_->sync_directory(directory);  // checkpoints/ itself may be new

  CheckpointId id{.generation = options_.generation, .step = snapshot.step};
  for (const CheckpointId& other : existing) {
    if (other.generation == id.generation && other.step == id.step) {
      id.serial = std::max(id.serial, other.serial + 1);
    }
  }
  const Path draft = workspace.gate() / "draft";
  checkpoint::write_folder(*files_, draft, snapshot, more);
  while (!files_->rename(draft, folder / id.name())) ++id.serial;
  files_->sync_directory(folder);

  Path saved = folder / id.name();
  try {
    prune(saved, workspace.gate(), snapshot.last_finite_step);
  } catch (const Error& error) {
    checkpoint::require_current(*files_, directory, options_.generation);
    logger_.warn("old checkpoints were not pruned: {}", error.what());
  }
  return saved;
}

std::optional<std::int64_t> CheckpointStore::fall_back(std::int64_t last_finite_step) {
  const Path directory = directory_.locate();
  checkpoint::require_current(*files_, directory, options_.generation);
  const Path folder = checkpoint::checkpoints_folder(directory);
  std::vector<CheckpointId> all = checkpoint::list_checkpoints(*files_, directory);
  // This process may have been frozen, and taken over, since that check.
  std::erase_if(all,
                [this](const CheckpointId& id) { return id.generation > options_.generation; });
  // An unreadable one is not passed over: loading it will succeed, or say why not.
  const auto sound = std::ranges::find_if(all, [&](const CheckpointId& id) {
    if (id.step >= last_finite_step) return false;
    const CheckpointHealth health = health_of(folder / id.name());
    return health == CheckpointHealth::kGood || health == CheckpointHealth::kUnreadable;
  });
  if (sound == all.end()) return std::nullopt;
  for (const CheckpointId& id : std::span(all.begin(), sound)) {
    std::ignore = files_->rename(folder / id.name(), folder / ("suspect-" + id.name()));
  }
  files_->sync_directory(folder);
  return sound->step;
}

CheckpointHealth CheckpointStore::health_of(const Path& checkpoint) const {
  return damaged_.contains(checkpoint.filename()) ? CheckpointHealth::kDamaged
                                                  : checkpoint::outline_health(*files_, checkpoint);
}

// Only what is older than `saved` goes. That one is known to be good, so savers that prune at the
// same time, or beside unnoticed damage, always leave a good checkpoint.
void CheckpointStore::prune(const Path& saved, const Path& trash, std::int64_t last_finite_step) {
  int kept = 0;
  bool older = false;
  bool kept_sound = false;
  for (const CheckpointId& id : checkpoint::list_checkpoints_in(*files_, saved.parent_path())) {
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
    } else if (health == CheckpointHealth::kUnreadable) {
      logger_.warn("the checkpoint {} is unreadable, so it is not pruned", path.string());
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
