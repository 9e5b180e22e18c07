#include "checkpointer.hpp"

#include <algorithm>

#include "agreement.hpp"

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
      log_(std::move(log)),
      record_(record),
      states_(states),
      telemetry_(telemetry),
      lease_(std::move(lease)) {
  record_.seed = settings.seed;
  if (!directory.empty()) {
    const std::uint64_t generation = plane.roster().generation;
    if (!lease_) lease_ = Lease::join(directory, generation);
    store_.emplace(directory, StoreOptions{static_cast<int>(settings_.keep), generation}, log_);
    if (plane.rank() == 0) saver_.emplace(*store_, log_);
    restore();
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
  last_saved_step_ = record_.step;
  last_saved_at_ = Clock::now();
  return snapshot;
}

void Checkpointer::save_if_due(Clock::time_point now) {
  if (lease_ && lease_->lost()) {
    throw LeaseLost("a later launch has taken the job directory over, so this one gives up");
  }
  if (!saver_ || record_.step <= std::max<std::int64_t>(last_saved_step_, 0)) return;
  const bool by_steps = settings_.every_steps > 0 && record_.step % settings_.every_steps == 0;
  const bool by_time = settings_.every_seconds > 0 && !saver_->busy() &&
                       seconds_between(last_saved_at_, now) >= settings_.every_seconds;
  if (by_steps || by_time) save_in_background();
}

void Checkpointer::save_in_background() {
  if (saver_) saver_->submit(take_snapshot());
}

void Checkpointer::cover(std::int64_t step) {
  if (last_saved_step_ < step) save_in_background();
}

void Checkpointer::save(const std::string& tag) {
  on_rank_0(plane_, tag, [this] {
    save_alone();
    return std::string();
  });
  durable_record_ = encode_job_record(record_);
}

void Checkpointer::save_alone() {
  if (!saver_) return;
  std::string record = encode_job_record(record_);
  if (record == durable_record_) return;
  const Telemetry::Interlude timed(telemetry_, Activity::kCheckpoint, "checkpoint");
  saver_->drain();
  Snapshot snapshot = take_snapshot();
  log_.debug("saved {}", store_->save(snapshot).string());
  saver_->keep_spare(std::move(snapshot));
  durable_record_ = std::move(record);
}

std::optional<std::int64_t> Checkpointer::rescue() {
  // Before its first step a fresh job has nothing to lose, and may not have tracked everything.
  if (!store_ || (!resumed_ && record_.step == 0)) return std::nullopt;
  if (encode_job_record(record_) == durable_record_) return record_.step;
  const Telemetry::Interlude timed(telemetry_, Activity::kCheckpoint, "checkpoint");
  return store_->save_as_survivor([this] { return take_snapshot(); },
                                  kMinRescuePatience + 2 * expected_save_time());
}

Seconds Checkpointer::expected_save_time() const {
  return Seconds(static_cast<double>(state_bytes_) / kSaveBytesPerSecond);
}

}  // namespace limber
