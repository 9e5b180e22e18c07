#pragma once

#include <cstdint>
#include <exception>
#include <filesystem>
#include <map>
#include <optional>
#include <string>

#include "limber/base/internal/logger.hpp"

namespace limber {

/// Keeps a job from dying of the same too-large local batch for ever, through a file in the job
/// directory that outlives a launch which saves nothing.
///
/// Rank 0 notes each local batch that the job has never completed before trying it. If the launch
/// ends there, the next one halves the cap: at once when memory is known to have run out, and
/// otherwise, since a preemption looks just the same, after the second death at that size.
class MemoryGuard {
 public:
  MemoryGuard(const std::filesystem::path& job_directory, int rank, Logger log);

  /// On rank 0: the cap that earlier launches have learnt for a loader.
  [[nodiscard]] std::optional<std::int64_t> cap(const std::string& loader) const;

  /// Before a step. Returns whether the job has never completed a local batch this large.
  bool begin_step(const std::string& loader, std::int64_t local_bsz);
  void complete_step();
  /// The step ended early, and not for lack of memory.
  void abandon_step();

  /// When the trainer has thrown. Returns whether the cap was lowered, so that a restart will help.
  bool note_failure(const std::exception& error);

  struct Attempt {
    std::string loader;
    std::int64_t local_bsz = 0;
    int deaths = 0;  ///< Earlier, at this size.
    std::string boot_id;
    std::int64_t oom_kills = 0;  ///< The kernel's count beforehand.
  };
  struct Notes {
    std::map<std::string, std::int64_t> completed;
    std::map<std::string, std::int64_t> caps;
    Attempt attempt;
    bool attempting = false;
  };

 private:
  void read();
  void write() const;
  void judge_last_launch();
  void lower_cap(const std::string& loader, std::int64_t local_bsz, std::string_view cause);

  std::filesystem::path file_;
  bool writes_;
  Logger log_;
  Notes notes_;
  std::string loader_;          // of the step in progress
  std::int64_t local_bsz_ = 0;  // 0 between steps
};

}  // namespace limber
