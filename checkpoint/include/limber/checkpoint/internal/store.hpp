#pragma once

#include <optional>
#include <set>

#include "limber/base/internal/file_system.hpp"
#include "limber/base/internal/logger.hpp"
#include "limber/checkpoint/internal/job_directory.hpp"
#include "limber/checkpoint/internal/lease.hpp"
#include "limber/checkpoint/internal/snapshot.hpp"
#include "limber/checkpoint/internal/survey.hpp"

namespace limber {

struct StoreOptions {
  int keep = 3;
  std::uint64_t generation = 0;  ///< From the Lease.
};

/// What made a streamed save fail has been mended, but its pieces are used up.
class StreamAgain : public Error {
 public:
  using Error::Error;
};

/// The checkpoints of one job directory. The newest is that of the latest generation, then of the
/// highest step, then the last saved. If the directory is moved, the store follows it.
///
/// Saves may run at once in several threads and processes, but not during this object's
/// load_newest().
class CheckpointStore {
 public:
  CheckpointStore(const std::filesystem::path& job_directory, StoreOptions options, Logger logger,
                  FileSystem& files = FileSystem::real());

  /// Throws an Error that names the directory unless a save could write there.
  void check_writable();

  /// The newest good checkpoint, wholly verified; nothing only if there is no checkpoint at all.
  /// Warns about damaged ones. Throws if none is good, or on meeting a newer format or one that
  /// stays unreadable.
  std::optional<Snapshot> load_newest();

  /// Commits a checkpoint atomically and durably, then prunes, and returns its folder. Throws
  /// LeaseLost if a later generation exists, wherever in this call the process was frozen.
  ///
  /// Pruning spares the newest checkpoint from before the snapshot's last finite step. On a full
  /// disk it frees space and begins again, or throws StreamAgain if `more` has given a piece.
  std::filesystem::path save(const Snapshot& snapshot, const PieceSource& more = {});

  /// Makes that checkpoint the newest, by putting "suspect-" before the names of the later ones,
  /// and returns its step. Changes nothing if there is no such checkpoint.
  std::optional<std::int64_t> fall_back(std::int64_t last_finite_step);

 private:
  class Workspace;

  std::filesystem::path commit(const std::filesystem::path& directory, const Snapshot& snapshot,
                               const PieceSource& more);
  /// Whether another attempt may succeed. Throws LeaseLost if a takeover caused the error.
  bool recover_from(const Error& error, const std::filesystem::path& directory,
                    std::int64_t last_finite_step);
  void prune(const std::filesystem::path& saved, const std::filesystem::path& trash,
             std::int64_t last_finite_step);
  [[nodiscard]] CheckpointHealth health_of(const std::filesystem::path& checkpoint) const;

  JobDirectory directory_;
  StoreOptions options_;
  Logger logger_;
  FileSystem* files_;
  std::set<std::filesystem::path> damaged_;  // the folders' own names
};

}  // namespace limber
