#pragma once

#include <optional>
#include <string>

#include "common/job_context.hpp"
#include "limber/checkpoint/internal/background_saver.hpp"
#include "limber/checkpoint/internal/lease.hpp"
#include "limber/checkpoint/internal/store.hpp"
#include "state/marks.hpp"
#include "state/state_registry.hpp"
#include "telemetry/telemetry.hpp"

namespace limber {

/// Decides when the job is saved, and by whom; Marks says from which bytes. State is the same on
/// every rank, so rank 0 saves on its own, unless a peer is lost. Every save must be asked for
/// between optimizer steps. Without a job directory, nothing is saved.
class Checkpointer {
 public:
  /// Rank 0 brings the directory's lease, and the others join it.
  Checkpointer(const JobContext& job, std::optional<Lease>& lease, HeldState& held,
               StateRegistry& states, Marks& marks, Telemetry& telemetry);

  /// Collective, and once, before any save. Fills the record and the states from what every rank
  /// holds, or else from the newest good checkpoint. False if there is none, and then the states of
  /// init.from are offered instead.
  bool restore();
  /// Takes the state that a save would write into memory, for the next group. It holds none if the
  /// checkpoint has all that counts, or this rank has no valid state.
  void hold();
  /// Set-up has ended, so the save of the state that the group started from need wait no longer.
  void save_held();
  /// Whether that save is still under way.
  [[nodiscard]] bool saving_held() const {
    return last_saved_step_ == held_step_ && saver_->busy();
  }

  [[nodiscard]] bool enabled() const { return store_.has_value(); }
  [[nodiscard]] std::int64_t last_saved_step() const { return last_saved_step_; }

  /// Whether the job has not moved since a save that it waited for.
  [[nodiscard]] bool is_durable() const { return encode_position() == durable_position_; }

  /// Saves hold it from now on, ahead of the vote: the code that has asked may not run again.
  void note_finish(const std::string& reason) { finish_asked_ = reason; }

  /// Starts a background save if one is due. Throws if a later launch has taken the directory.
  void save_if_due(Clock::time_point now);
  /// False if it must wait for an exact source, or for the copy to be free. Without room for a
  /// copy, it saves before it returns. A failure is logged, not thrown.
  bool save_in_background();
  /// The same with the live states, whatever the source, and it waits for the copy.
  void save_live_in_background();
  /// Returns once this step is durable, or the failure has been logged.
  void secure_step();

  /// Collective. Returns once the checkpoint is durable, or throws on every rank.
  void save(const std::string& tag);
  /// The same on rank 0, without telling the others.
  void save_alone();
  /// Collective. For a job.once after the training, which must not drop a model whose handle has
  /// ended: until the next step, such states stay as they were in the last checkpoint.
  void save_at_rest(const std::string& tag, bool live);

  /// For every survivor of a lost peer that holds a valid state. Returns the saved step.
  std::optional<std::int64_t> rescue();
  /// Rank 0's profile, which a survivor saves in place of its own.
  [[nodiscard]] std::string encode_profile() const;
  void keep_profile(std::string encoded) { rank_0_profile_ = std::move(encoded); }

  /// For weights that are not finite: makes the newest checkpoint that a finite step has followed
  /// the one to resume from. Returns a sentence about it, on rank 0.
  std::string fall_back();

  /// How long the last save of a large state took for each byte.
  [[nodiscard]] std::optional<double> seconds_per_byte() const;

 private:
  StateRegistry::SharedBytes share_newest();
  StateRegistry::SharedBytes share_held();
  void resume_from(StateRegistry::SharedBytes saved);
  void start_saver();
  [[nodiscard]] JobRecord record_to_save() const;
  [[nodiscard]] std::string encode_position() const;
  void label(Snapshot& snapshot, const std::string& loss);
  void write_now(bool live);
  void try_write_now(bool live);
  void submit_copy();
  void note_save();

  const JobContext& job_;
  JobRecord& record_;
  StateRegistry& states_;
  Marks& marks_;
  Telemetry& telemetry_;
  std::optional<Lease>& lease_;
  HeldState& held_;
  std::optional<std::int64_t> held_step_;  // on rank 0
  bool save_delayed_ = false;
  std::optional<CheckpointStore> store_;
  std::optional<BackgroundSaver> saver_;  // rank 0's, or that of the survivor elected to save
  bool resumed_ = false;
  std::string durable_position_;  // a job that has not moved since needs no new checkpoint
  std::int64_t last_saved_step_ = -1;
  Clock::time_point last_saved_at_ = Clock::now();
  std::optional<std::int64_t> resting_at_;  // the step of the last save_at_rest
  std::optional<std::string> finish_asked_;
  bool saved_large_ = false;
  std::string rank_0_profile_;
};

}  // namespace limber
