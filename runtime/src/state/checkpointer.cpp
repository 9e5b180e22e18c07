#include "state/checkpointer.hpp"

#include <algorithm>

#include "common/agreement.hpp"
#include "limber/checkpoint/internal/rescue.hpp"

namespace limber {
namespace {

// A cautious figure for shared storage.
constexpr double kSaveBytesPerSecond = 50e6;
constexpr Seconds kMinRescuePatience{30};
constexpr const char* kRestoreTag = "the restoring of the checkpoint";

}  // namespace

Checkpointer::Checkpointer(const JobContext& job, std::optional<Lease> lease, StateRegistry& states,
                           Telemetry& telemetry)
    : plane_(job.plane),
      settings_(job.settings.checkpoint),
      save_timeout_(job.settings.timeout.save),
      log_(job.log),
      record_(job.record),
      states_(states),
      telemetry_(telemetry),
      lease_(std::move(lease)) {
  if (job.directory.empty()) return;
  const std::uint64_t generation = plane_.roster().generation;
  if (!lease_) lease_ = Lease::join(job.directory, generation);
  store_.emplace(job.directory, StoreOptions{static_cast<int>(settings_.keep), generation}, log_);
}

// Rank 0 reads for everyone, so that all ranks agree whatever their file systems have cached.
std::optional<Snapshot> Checkpointer::load_newest() {
  std::optional<Snapshot> snapshot;
  if (!store_) return snapshot;
  on_rank_0(plane_, kRestoreTag, [&] {
    store_->check_writable();
    snapshot = store_->load_newest();
    return std::string();
  });
  return snapshot;
}

bool Checkpointer::restore(std::optional<Snapshot> snapshot) {
  const std::string count =
      plane_.broadcast(kRestoreTag, snapshot ? std::to_string(snapshot->states.size()) : "");
  resumed_ = !count.empty();
  if (resumed_) receive(snapshot ? std::move(snapshot->states) : StateBytes(), std::stoul(count));
  if (store_ && plane_.rank() == 0) start_saver();
  ++record_.launches;
  if (resumed_) {
    durable_record_ = encode_job_record(record_);
    last_saved_step_ = record_.step;
  }
  last_saved_at_ = Clock::now();
  return resumed_;
}

void Checkpointer::receive(StateBytes saved, std::size_t count) {
  StateBytes received;
  for (std::size_t left = count; left > 0; --left) {
    auto entry = saved.empty() ? StateBytes::node_type() : saved.extract(saved.begin());
    const std::string name = plane_.broadcast(kRestoreTag, entry ? entry.key() : "");
    received[name] = plane_.broadcast(kRestoreTag, entry ? std::move(entry.mapped()) : "");
  }
  const auto record = received.extract(std::string(kJobRecordState));
  if (!record) throw Error(fmt::format("the checkpoint has no state \"{}\"", kJobRecordState));
  record_ = decode_job_record(record.mapped());
  states_.resume_from(std::move(received));
}

// After load_newest(), because the saver's copy of the store must know which checkpoints are
// damaged.
void Checkpointer::start_saver() {
  saver_.emplace(*store_, save_timeout_, log_);
}

void Checkpointer::reserve(const std::string& /*name*/, const std::string& bytes) {
  state_bytes_ += bytes.size();
}

Snapshot Checkpointer::take_snapshot() {
  const Telemetry::Interlude timed(telemetry_, Activity::kCheckpoint, "checkpoint copy");
  Snapshot snapshot = Snapshot();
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
  if (lease_->misplaced()) {
    lease_->require_held();
    save_in_background();
    lease_->directory().require_in_place();
  }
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
    saver_->submit(std::make_shared<Snapshot>(take_snapshot()));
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
  saver_->save(std::make_shared<Snapshot>(std::move(snapshot)));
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
    saver_->save(std::make_shared<Snapshot>(take_snapshot()));
    return record_.step;
  };
  return save_as_survivor(lease_->directory().locate(), lease_->generation(), save_own_state,
                          kMinRescuePatience + 2 * expected_save_time(), log_);
}

Seconds Checkpointer::expected_save_time() const {
  return Seconds(static_cast<double>(state_bytes_) / kSaveBytesPerSecond);
}

}  // namespace limber
