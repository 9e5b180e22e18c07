#include "state/checkpointer.hpp"

#include <algorithm>

#include "common/agreement.hpp"
#include "limber/checkpoint/internal/rescue.hpp"
#include "state/initial_states.hpp"

namespace limber {
namespace {

// Another survivor waits this long for the one that saves, on a slow shared disk.
constexpr Seconds kMinRescuePatience{30};
constexpr double kRescueBytesPerSecond = 25e6;
// A rank in an evaluation hears of a loss only at its next batch.
constexpr Seconds kRescueNotice{10};
// The save after a change would slow the trainer's set-up, but must not wait for a long one.
constexpr Seconds kTimeForSetUp{0.5};
constexpr const char* kRestoreTag = "the restoring of the checkpoint";

using Source = Marks::Source;

struct Found {
  std::size_t states = 0;
  std::size_t own = 0;  // whether they are of this job's checkpoint
};

}  // namespace

Checkpointer::Checkpointer(const JobContext& job, std::optional<Lease>& lease, HeldState& held,
                           StateRegistry& states, Marks& marks, Telemetry& telemetry)
    : job_(job),
      record_(job.record),
      states_(states),
      marks_(marks),
      telemetry_(telemetry),
      lease_(lease),
      held_(held) {
  if (job.directory.empty()) return;
  const std::uint64_t generation = job.plane.roster().generation;
  if (!lease_) lease_ = Lease::join(job.directory, generation);
  store_.emplace(job.directory,
                 StoreOptions{static_cast<int>(job.settings.checkpoint.keep), generation}, job.log);
}

// Rank 0 reads for everyone, so that all ranks agree whatever their file systems have cached.
StateRegistry::SharedBytes Checkpointer::share_newest() {
  StateBytes saved;
  const auto found = detail::from_bytes<Found>(on_rank_0(job_.plane, kRestoreTag, [&] {
    if (store_) store_->check_writable();
    std::optional<Snapshot> snapshot = store_ ? store_->load_newest() : std::nullopt;
    saved = snapshot ? std::move(snapshot->states) : read_initial_states(job_);
    return detail::to_bytes(Found{saved.size(), snapshot ? 1U : 0U});
  }));
  resumed_ = found.own != 0;
  StateRegistry::SharedBytes shared;
  for (std::size_t left = found.states; left > 0; --left) {
    auto entry = saved.empty() ? StateBytes::node_type() : saved.extract(saved.begin());
    const std::string name = job_.plane.broadcast(kRestoreTag, entry ? entry.key() : "");
    shared[name] = std::make_shared<std::string>(
        job_.plane.broadcast(kRestoreTag, entry ? std::move(entry.mapped()) : ""));
  }
  return shared;
}

StateRegistry::SharedBytes Checkpointer::share_held() {
  StateRegistry::SharedBytes shared;
  for (auto& [name, bytes] : held_.snapshot->states) shared[name] = {held_.snapshot, &bytes};
  // The ranks' records differ in their timings.
  std::shared_ptr<std::string>& record = shared.at(std::string(kJobRecordState));
  record = std::make_shared<std::string>(job_.plane.broadcast(kRestoreTag, *record));
  resumed_ = true;
  return shared;
}

bool Checkpointer::restore() {
  StateRegistry::SharedBytes saved = held_.snapshot ? share_held() : share_newest();
  if (resumed_) {
    resume_from(std::move(saved));
  } else {
    for (const auto& [name, bytes] : saved) record_.initial_states.insert(name);
    states_.offer(std::move(saved));
  }
  if (store_ && job_.plane.rank() == 0) start_saver();
  if (saver_ && held_.snapshot) {
    saver_->submit(held_.snapshot, kTimeForSetUp);
    save_delayed_ = true;
    held_step_ = record_.step;
  }
  ++record_.launches;
  if (resumed_) {
    if (const std::string loss = std::exchange(record_.inexact, {}); !loss.empty()) {
      job_.job_log.warn("the checkpoint is inexact: {}", loss);
    }
    if (!held_.snapshot) durable_position_ = encode_position();
    last_saved_step_ = record_.step;
  }
  last_saved_at_ = Clock::now();
  rank_0_profile_ = encode_profile();
  return resumed_;
}

void Checkpointer::resume_from(StateRegistry::SharedBytes saved) {
  const auto record = saved.extract(std::string(kJobRecordState));
  if (!record) throw Error(fmt::format("the checkpoint has no state \"{}\"", kJobRecordState));
  record_ = decode_job_record(*record.mapped());
  const auto journal = saved.extract(kOnceJournalState);
  marks_.note_restored(journal ? decode_once_journal(*journal.mapped()) : OnceJournal());
  states_.resume_from(std::move(saved));
}

void Checkpointer::hold() {
  if (marks_.source() == Source::kSaved) return;  // so what it started from, if anything
  held_ = {};
  const bool in_first_set_up = !resumed_ && record_.step == 0 && record_.resume_point.event.empty();
  const bool better_on_disk = resting_at_ == record_.step || (!marks_.exact() && is_durable());
  if (in_first_set_up || better_on_disk || marks_.source() == Source::kNone) return;
  if (saver_) saver_->flush();
  const std::string loss = marks_.loss();
  StateCopy& copy = marks_.copy();
  if (marks_.source() != Source::kCopy) {
    marks_.copy_live(/*with_large=*/true);
  } else if (!copy.missing().empty()) {
    copy.take_large();
  }
  if (!copy.missing().empty()) {
    job_.log.warn("there is no memory for a copy of the state, so it goes through the disk");
    rescue();
    return;
  }
  const std::shared_ptr<Snapshot> snapshot = copy.share();
  label(*snapshot, loss);
  held_ = HeldState::of(snapshot);
}

// After load_newest(), because the saver's copy of the store must know which checkpoints are
// damaged.
void Checkpointer::start_saver() {
  saver_.emplace(*store_, Seconds(job_.settings.timeout.save), job_.log);
  marks_.copy_in_use = [this] { return saver_->busy(); };
}

JobRecord Checkpointer::record_to_save() const {
  JobRecord record = record_;
  if (!record.finish_reason) record.finish_reason = finish_asked_;
  return record;
}

// Without the resume point: where only that has moved, the last checkpoint resumes just as exactly.
std::string Checkpointer::encode_position() const {
  JobRecord record = record_to_save();
  record.resume_point = {};
  record.inexact = marks_.source() == Source::kAfterStep ? "after a step" : "";
  return encode_job_record(record);
}

std::string Checkpointer::encode_profile() const {
  return encode_job_record({.profile = record_.profile, .costs = record_.costs});
}

void Checkpointer::label(Snapshot& snapshot, const std::string& loss) {
  JobRecord record = record_to_save();
  record.inexact = loss;
  if (job_.plane.rank() != 0) {
    JobRecord timings = decode_job_record(rank_0_profile_);
    record.profile = std::move(timings.profile);
    record.costs = std::move(timings.costs);
  }
  snapshot.step = record.step;
  snapshot.epoch = record.epoch;
  snapshot.last_finite_step = record.last_finite_step;
  snapshot.states[std::string(kJobRecordState)] = encode_job_record(record);
}

void Checkpointer::note_save() {
  last_saved_step_ = record_.step;
  last_saved_at_ = Clock::now();
  saved_large_ = states_.size() > kSmallStateBytes;
}

void Checkpointer::write_now(bool live) {
  const Telemetry::Interlude timed(telemetry_, Activity::kCheckpoint, "checkpoint");
  lease_->require_held();
  const auto head = std::make_shared<Snapshot>();
  const bool from_copy = !live && marks_.source() == Source::kCopy;
  label(*head, live ? "" : marks_.loss());

  const std::set<std::string> ended =
      resting_at_ == record_.step ? states_.ended() : std::set<std::string>();
  if (!ended.empty()) saver_->flush();
  const std::optional<Snapshot> last = ended.empty() ? std::nullopt : store_->load_newest();
  saver_->save(head, [&](const BackgroundSaver::Emit& emit) {
    std::set<std::string> lacking = ended;
    const auto put = [&](const std::string& name, std::string_view bytes) {
      lacking.erase(name);
      emit(name, bytes);
    };
    if (from_copy) {
      marks_.copy().emit(put);
    } else {
      states_.for_each_saved([&](const TrackedState& state) {
        state.stream([&](std::string_view part) { put(state.name, part); });
      });
    }
    for (const std::string& name : lacking) {
      if (last && last->states.contains(name)) emit(name, last->states.at(name));
    }
  });
  note_save();
}

void Checkpointer::try_write_now(bool live) {
  try {
    write_now(live);
  } catch (const std::exception& error) {
    job_.log.error("a background save failed: {}", error.what());
    note_save();
  }
}

void Checkpointer::submit_copy() {
  const std::shared_ptr<Snapshot> snapshot = marks_.copy().share();
  label(*snapshot, "");
  saver_->submit(snapshot);
  note_save();
}

void Checkpointer::save_held() {
  if (std::exchange(save_delayed_, false)) saver_->hurry();
}

void Checkpointer::save_if_due(Clock::time_point now) {
  save_held();
  if (lease_ && lease_->lost()) {
    throw LeaseLost("a later launch has taken the job directory over, so this one gives up");
  }
  if (lease_ && lease_->misplaced()) {
    lease_->require_held();
    save_alone();
    lease_->directory().require_in_place();
  }
  if (!saver_) return;
  saver_->report_if_stuck(now);
  // While gradients are not finite the weights may be ruined.
  const std::int64_t saved = std::max<std::int64_t>(last_saved_step_, 0);
  if (record_.step <= saved || record_.skipped_in_a_row > 0) return;
  const Settings::Checkpoint& settings = job_.settings.checkpoint;
  const std::int64_t stride = settings.every_steps;
  const bool by_steps = stride > 0 && record_.step / stride > saved / stride;
  const bool by_time = settings.every_seconds > 0 && !saver_->busy() &&
                       seconds_between(last_saved_at_, now) >= settings.every_seconds;
  if (by_steps || by_time) save_in_background();
}

bool Checkpointer::save_in_background() {
  if (!saver_ || marks_.source() == Source::kSaved || marks_.source() == Source::kNone) return true;
  const bool busy = saver_->busy();
  if (!marks_.exact() || (busy && states_.size() > kSmallStateBytes)) return false;
  if (marks_.source() == Source::kLive) marks_.copy_live(/*with_large=*/!busy);
  if (busy && marks_.copy().has_large()) return false;
  marks_.copy().missing().empty() ? submit_copy() : try_write_now(/*live=*/true);
  return true;
}

void Checkpointer::save_live_in_background() {
  if (!saver_) return;
  try {
    if (states_.size() > kSmallStateBytes) saver_->flush();
  } catch (const Error& error) {
    job_.log.error("a background save failed: {}", error.what());
    return;
  }
  marks_.copy_live(/*with_large=*/true);
  marks_.copy().missing().empty() ? submit_copy() : try_write_now(/*live=*/true);
}

void Checkpointer::secure_step() {
  if (!saver_) return;
  try {
    last_saved_step_ < record_.step ? save_alone() : saver_->flush();
  } catch (const std::exception& error) {
    job_.log.error("the save before a larger batch failed: {}", error.what());
  }
}

void Checkpointer::save(const std::string& tag) {
  on_rank_0(job_.plane, tag, [&] {
    save_alone();
    return std::string();
  });
  if (job_.plane.rank() != 0 && enabled()) durable_position_ = encode_position();
}

void Checkpointer::save_alone() {
  if (saver_ && marks_.source() == Source::kSaved && held_.snapshot) saver_->save(held_.snapshot);
  if (!saver_ || marks_.source() == Source::kSaved || marks_.source() == Source::kNone) return;
  std::string position = encode_position();
  if (position == durable_position_) return;
  write_now(/*live=*/false);
  // A later save with a whole copy may do better.
  if (marks_.exact() || marks_.source() == Source::kAfterStep) {
    durable_position_ = std::move(position);
  }
}

void Checkpointer::save_at_rest(const std::string& tag, bool live) {
  resting_at_ = record_.step;
  on_rank_0(job_.plane, tag, [&] {
    if (saver_) write_now(live);
    return std::string();
  });
  if (enabled()) durable_position_ = encode_position();
}

std::optional<std::int64_t> Checkpointer::rescue() {
  // Before its first step a fresh job has nothing to lose, and may not have tracked everything.
  if (!store_ || (!resumed_ && record_.step == 0)) return std::nullopt;
  if (marks_.source() == Source::kSaved || is_durable()) {
    return record_.step;
  }
  const Seconds patience =
      kMinRescuePatience + Seconds(static_cast<double>(states_.size()) / kRescueBytesPerSecond);
  if (marks_.source() == Source::kNone) {
    return await_survivor(lease_->directory().locate(), lease_->generation(), kRescueNotice,
                          patience);
  }
  lease_->require_held();
  const auto save_own_state = [this] {
    if (!saver_) start_saver();
    if (!marks_.exact()) job_.log.warn("this checkpoint is inexact: {}", marks_.loss());
    write_now(/*live=*/false);
    return record_.step;
  };
  return save_as_survivor(lease_->directory().locate(), lease_->generation(), save_own_state,
                          patience, job_.log);
}

std::string Checkpointer::fall_back() {
  if (!saver_) return "";
  try {
    saver_->flush();
    if (const auto step = store_->fall_back(record_.last_finite_step)) {
      return fmt::format(
          "; the job will resume from step {}, the last checkpoint that a finite step has "
          "followed, "
          "and any later ones now have names that begin with suspect-",
          *step);
    }
    return "; no checkpoint is known to be sound";
  } catch (const Error& error) {
    return fmt::format("; the newest checkpoints may hold these weights: {}", error.what());
  }
}

std::optional<double> Checkpointer::seconds_per_byte() const {
  return saved_large_ && !saver_->busy() ? saver_->seconds_per_byte() : std::nullopt;
}

}  // namespace limber
