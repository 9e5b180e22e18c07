#include "state/checkpointer.hpp"

#include <algorithm>

#include "common/agreement.hpp"
#include "limber/checkpoint/internal/rescue.hpp"

namespace limber {
namespace {

// A cautious figure for shared storage.
constexpr double kSaveBytesPerSecond = 50e6;
constexpr Seconds kMinRescuePatience{30};

}  // namespace

Checkpointer::Checkpointer(ControlPlane& plane, const std::filesystem::path& directory,
                           std::optional<Lease> lease, const Settings& settings, Logger log,
                           JobRecord& record, StateRegistry& states, Telemetry& telemetry)
    : plane_(plane),
      settings_(settings.checkpoint),
      save_timeout_(settings.timeout.save),
      log_(std::move(log)),
      record_(record),
      states_(states),
      telemetry_(telemetry),
      lease_(std::move(lease)) {
  record_.seed = settings.seed;
  if (!directory.empty()) {
    directory_ = std::filesystem::absolute(directory);
    const std::uint64_t generation = plane.roster().generation;
    if (!lease_) lease_ = Lease::join(directory, generation);
    store_.emplace(directory, StoreOptions{static_cast<int>(settings_.keep), generation}, log_);
    restore();
    if (plane.rank() == 0) start_saver();
  }
  ++record_.launches;
  if (resumed_) {
    durable_record_ = encode_job_record(record_);
    last_saved_step_ = record_.step;
  }
  last_saved_at_ = Clock::now();
}

// Rank 0 reads for everyone, so that all ranks agree whatever their file systems have cached.
void Checkpointer::restore() {
  const std::string tag = "the restoring of the checkpoint";
  StateBytes saved;
  const std::string count = on_rank_0(plane_, tag, [&] {
    store_->check_writable();
    std::optional<Snapshot> snapshot = store_->load_newest();
    if (!snapshot) return std::string();
    saved = std::move(snapshot->states);
    return std::to_string(saved.size());
  });
  if (count.empty()) return;

  StateBytes received;
  for (std::size_t left = std::stoul(count); left > 0; --left) {
    auto entry = saved.empty() ? StateBytes::node_type() : saved.extract(saved.begin());
    const std::string name = plane_.broadcast(tag, entry ? entry.key() : "");
    received[name] = plane_.broadcast(tag, entry ? std::move(entry.mapped()) : "");
  }
  const auto record = received.extract(std::string(kJobRecordState));
  if (!record) throw Error(fmt::format("the checkpoint has no state \"{}\"", kJobRecordState));
  record_ = decode_job_record(record.mapped());
  states_.resume_from(std::move(received));
  resumed_ = true;
}

// After restore(), because the saver's copy of the store must know which checkpoints are damaged.
void Checkpointer::start_saver() {
  saver_.emplace(*store_, save_timeout_, log_);
}

void Checkpointer::reserve(const std::string& name, std::string bytes) {
  state_bytes_ += bytes.size();
  if (!saver_) return;
  Snapshot spare = saver_->recycle();
  spare.states[name] = std::move(bytes);
  saver_->keep_spare(std::move(spare));
}

Snapshot Checkpointer::take_snapshot() {
  const Telemetry::Interlude timed(telemetry_, Activity::kCheckpoint, "checkpoint copy");
  Snapshot snapshot = saver_ ? saver_->recycle() : Snapshot();
  snapshot.step = record_.step;
  snapshot.epoch = record_.epoch;
  states_.write_all(snapshot.states);
  snapshot.states[std::string(kJobRecordState)] = encode_job_record(record_);
  state_bytes_ = 0;
  for (const auto& [name, bytes] : snapshot.states) state_bytes_ += bytes.size();
  return snapshot;
}

void Checkpointer::note_save() {
  last_saved_step_ = record_.step;
  last_saved_at_ = Clock::now();
}

void Checkpointer::save_if_due(Clock::time_point now) {
  if (lease_ && lease_->lost()) {
    throw LeaseLost("a later launch has taken the job directory over, so this one gives up");
  }
  if (!saver_) return;
  saver_->report_if_stuck(now);
  // While gradients are not finite the weights may be ruined, and saving them would prune the
  // checkpoints that are not.
  const std::int64_t saved = std::max<std::int64_t>(last_saved_step_, 0);
  if (record_.step <= saved || record_.skipped_in_a_row > 0) return;
  const std::int64_t stride = settings_.every_steps;
  const bool by_steps = stride > 0 && record_.step / stride > saved / stride;
  const bool by_time = settings_.every_seconds > 0 && !saver_->busy() &&
                       seconds_between(last_saved_at_, now) >= settings_.every_seconds;
  if (by_steps || by_time) save_in_background();
}

void Checkpointer::save_in_background() {
  if (!saver_) return;
  try {
    saver_->submit(take_snapshot());
  } catch (const std::exception& error) {
    log_.error("a background save failed: {}", error.what());
  }
  note_save();
}

void Checkpointer::cover(std::int64_t step) {
  if (last_saved_step_ < step) save_in_background();
}

void Checkpointer::save(const std::string& tag, const std::set<std::string>& kept_from_last) {
  on_rank_0(plane_, tag, [&] {
    save_alone(kept_from_last);
    return std::string();
  });
  durable_record_ = encode_job_record(record_);
}

void Checkpointer::save_alone(const std::set<std::string>& kept_from_last) {
  if (!saver_) return;
  std::string record = encode_job_record(record_);
  if (record == durable_record_) return;
  const Telemetry::Interlude timed(telemetry_, Activity::kCheckpoint, "checkpoint");
  lease_->require_held();
  Snapshot snapshot = take_snapshot();
  if (auto last = kept_from_last.empty() ? std::nullopt : store_->load_newest()) {
    for (const std::string& name : kept_from_last)
      snapshot.states.insert(last->states.extract(name));
  }
  saver_->save(std::move(snapshot));
  note_save();
  durable_record_ = std::move(record);
}

void Checkpointer::warn_of_unsaved_steps() const {
  const std::int64_t saved = std::max<std::int64_t>(last_saved_step_, 0);
  if (!saver_ || record_.step <= saved) return;
  log_.warn("steps {} to {} are not saved; a custom loader must end with end_pass()", saved + 1,
            record_.step);
}

std::optional<std::int64_t> Checkpointer::rescue() {
  // Before its first step a fresh job has nothing to lose, and may not have tracked everything.
  if (!store_ || (!resumed_ && record_.step == 0)) return std::nullopt;
  if (encode_job_record(record_) == durable_record_) return record_.step;
  const Telemetry::Interlude timed(telemetry_, Activity::kCheckpoint, "checkpoint");
  lease_->require_held();
  const auto save_own_state = [this] {
    if (!saver_) start_saver();
    saver_->save(take_snapshot());
    return record_.step;
  };
  return save_as_survivor(directory_, lease_->generation(), save_own_state,
                          kMinRescuePatience + 2 * expected_save_time(), log_);
}

Seconds Checkpointer::expected_save_time() const {
  return Seconds(static_cast<double>(state_bytes_) / kSaveBytesPerSecond);
}

}  // namespace limber
