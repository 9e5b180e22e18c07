#pragma once

#include <optional>
#include <string>

#include "common/job_context.hpp"
#include "limber/checkpoint/internal/background_saver.hpp"
#include "limber/checkpoint/internal/lease.hpp"
#include "limber/checkpoint/internal/store.hpp"
#include "state/state_registry.hpp"
#include "telemetry/telemetry.hpp"

namespace limber {

/// Decides when the job is saved, and by whom. State is the same on every rank, so rank 0 saves on
/// its own, unless a peer is lost. Every save must be asked for between optimizer steps. Without a
/// job directory, nothing is saved.
class Checkpointer {
 public:
  /// Rank 0 brings the directory's lease.
  Checkpointer(const JobContext& job, std::optional<Lease> lease, StateRegistry& states,
               Telemetry& telemetry);

  /// Collective. Gives rank 0 the newest good checkpoint, if there is one.
  std::optional<Snapshot> load_newest();
  /// Collective, and once, before any save. Fills the record and the states of all ranks from rank
  /// 0's snapshot, and returns whether it had one.
  bool restore(std::optional<Snapshot> snapshot);

  [[nodiscard]] bool enabled() const { return store_.has_value(); }

  /// Takes a state's bytes as the buffer for its first save, which then meets no page faults.
  void reserve(const std::string& name, const std::string& bytes);

  /// Starts a background save if one is due. Throws if a later launch has taken the directory.
  void save_if_due(Clock::time_point now);
  /// A failure is logged, not thrown.
  void save_in_background();
  /// The same, unless a save at or after `step` has been started.
  void cover(std::int64_t step);

  /// Collective. Returns once the checkpoint is durable, or throws on every rank. The states named
  /// in `kept_from_last`, whose handles have ended, stay as they were in the last checkpoint.
  void save(const std::string& tag, const std::set<std::string>& kept_from_last = {});
  /// The same on rank 0, without telling the others.
  void save_alone(const std::set<std::string>& kept_from_last = {});
  void warn_of_unsaved_steps() const;

  /// For every survivor of a lost peer that holds a valid state. Returns the saved step.
  std::optional<std::int64_t> rescue();

  /// How long a stop would take to save.
  [[nodiscard]] Seconds expected_save_time() const;

  /// The size of one copy of all states.
  [[nodiscard]] std::size_t state_bytes() const { return state_bytes_; }

 private:
  void receive(StateBytes saved, std::size_t count);
  Snapshot take_snapshot();
  void start_saver();
  void note_save();

  ControlPlane& plane_;
  Settings::Checkpoint settings_;
  Seconds save_timeout_;
  Logger log_;
  JobRecord& record_;
  StateRegistry& states_;
  Telemetry& telemetry_;
  std::optional<Lease> lease_;
  std::optional<CheckpointStore> store_;
  std::optional<BackgroundSaver> saver_;  // rank 0's, or that of the survivor elected to save
  bool resumed_ = false;
  std::string durable_record_;  // a job that has not moved since needs no new checkpoint
  std::int64_t last_saved_step_ = -1;
  Clock::time_point last_saved_at_ = Clock::now();
  std::size_t state_bytes_ = 0;
};

}  // namespace limber
