#pragma once

#include <cstdint>
#include <exception>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>

#include "limber/base/internal/logger.hpp"

namespace limber {

/// Keeps a job from dying of the same too-large local batch for ever, through files in the job
/// directory that outlive a launch which saves nothing.
///
/// Rank 0 notes each local batch that the job has never completed before trying it. If the launch
/// ends there, the cap is halved: at once when memory is known to have run out, and otherwise,
/// since a preemption looks just the same, after the second death at that size. Where smaller
/// batches turn out not to help, the cap goes back to what it was.
class MemoryGuard {
 public:
  MemoryGuard(const std::filesystem::path& job_directory, int rank, std::uint64_t generation,
              Logger log);
  ~MemoryGuard();

  /// On rank 0: the cap that earlier launches have learnt for a loader.
  [[nodiscard]] std::optional<std::int64_t> cap(const std::string& loader) const;

  /// On rank 0: whether the job has never completed a local batch this large.
  [[nodiscard]] bool is_untried(const std::string& loader, std::int64_t local_bsz) const;

  /// Only between these two can the batch be to blame: not in a save before, nor in the update.
  void begin_step(const std::string& loader, std::int64_t local_bsz);
  void complete_micro_batches();
  /// The step ended early, and not for lack of memory.
  void abandon_step();

  /// When the trainer has thrown. Returns whether the cap was lowered, so that a restart will help.
  bool note_failure(const std::exception& error);

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace limber
