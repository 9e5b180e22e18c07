#include "state/marks.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "limber/checkpoint/internal/checksum.hpp"

namespace limber {
namespace {

// Rank 0, and one that would outlive its node if there is such a rank. Where any ranks may go on
// alone, all.
bool keeps_large(const JobContext& job) {
  if (job.settings.elastic.min_replicas) return true;
  const std::vector<int>& leaders = job.plane.roster().leaders;
  const auto elsewhere = std::ranges::find_if(leaders, [](int leader) { return leader != 0; });
  const int second = elsewhere == leaders.end() ? 1 : *elsewhere;
  return job.plane.rank() == 0 || job.plane.rank() == second;
}

}  // namespace

Marks::Marks(const JobContext& job, const StateRegistry& states, Telemetry& telemetry,
             HeldState& held)
    : job_(job),
      states_(states),
      telemetry_(telemetry),
      held_(held),
      keeps_large_(keeps_large(job)) {
  if (held.snapshot) copy_.adopt(held.snapshot);
}

bool Marks::exact() const {
  return source() == Source::kCopy ? copy_.missing().empty() : source() != Source::kAfterStep;
}

std::string Marks::loss() const {
  if (exact()) return "";
  if (source_ == Source::kAfterStep) {
    return fmt::format(
        "it was taken between step {} and the next, so the rest of what the trainer does there, "
        "such as an evaluation after step.commit(), is lost",
        job_.record.step);
  }
  return fmt::format(
      "it was taken outside a training pass, and \"{}\" had been too large to copy before that, so "
      "what the trainer had changed there since then is changed again",
      fmt::join(copy_.missing(), "\", \""));
}

void Marks::reach(const ResumePoint& point) {
  if (frozen_) return;
  if (job_.record.resume_point != point) job_.record.resume_point = point;
  source_ = Source::kLive;
  copy_is_live_ = false;
  if (held_.snapshot && !replay_.awaits_once()) held_ = {};
}

void Marks::set(const ResumePoint& point) {
  hold(point, /*at_any_cost=*/false);
}

void Marks::set_at_rest(const ResumePoint& point) {
  hold(point, /*at_any_cost=*/job_.plane.rank() == 0);
}

void Marks::hold(const ResumePoint& point, bool at_any_cost) {
  if (frozen_) return;
  // A background save at this very point may have made the copy already.
  if (source_ != Source::kLive || job_.record.resume_point != point) reach(point);
  journal_.clear();
  at_rest_ = at_any_cost;
  source_ = job_.directory.empty() ? Source::kNone : Source::kCopy;
  if (source_ == Source::kNone || std::exchange(copy_is_live_, false)) return;
  const Clock::time_point began = Clock::now();
  const std::size_t bytes = states_.size();
  copy_live(at_any_cost || (keeps_large_ && time_.affords(bytes)));
  copy_is_live_ = false;
  if (!at_any_cost) time_.charge(copy_.missing().empty() ? bytes : 0, began);
  give_up_if_not_keeper();
}

void Marks::give_up_if_not_keeper() {
  if (!keeps_large_ && !copy_.missing().empty()) source_ = Source::kNone;
}

void Marks::note_restored(OnceJournal journal) {
  source_ = Source::kSaved;
  replay_.resume(job_.record.resume_point, std::move(journal));
}

void Marks::leave_step() {
  if (!frozen_) source_ = Source::kAfterStep;
  copy_is_live_ = false;
}

void Marks::freeze(Source source) {
  if (!std::exchange(frozen_, true)) source_ = source;
}

void Marks::copy_live(bool with_large) {
  const Telemetry::Interlude timed(telemetry_, Activity::kCheckpoint, "checkpoint copy");
  copy_.take(with_large && !copy_in_use());
  copy_is_live_ = copy_.missing().empty();
}

std::optional<Marks::Hashes> Marks::hash_before_once() {
  if (source_ != Source::kCopy) return std::nullopt;
  return hash_states(copy_.missing().empty() && (at_rest_ || time_.affords(3 * states_.size())));
}

Marks::Hashes Marks::hash_states(bool with_large) {
  const Clock::time_point began = Clock::now();
  Hashes hashes{.with_large = with_large};
  states_.for_each_tracked([&](const TrackedState& state) {
    if (with_large || !copy_.is_large(state.name)) hashes.by_state[state.name] = state.hash();
  });
  time_.charge(0, began);
  return hashes;
}

void Marks::note_once(const ResumePoint& point, const std::optional<Hashes>& before) {
  if (source_ != Source::kCopy || !before) return;
  if (!before->with_large) copy_.distrust_large();
  const Hashes after = hash_states(before->with_large);
  if (after.by_state != before->by_state) {
    const bool plain_code_ran = std::ranges::any_of(before->by_state, [this](const auto& state) {
      const std::string* const copied = copy_.find(state.first);
      return copied != nullptr && checksum_of(*copied) != state.second;
    });
    for (const auto& [name, hash] : after.by_state) {
      const auto was = before->by_state.find(name);
      if (was != before->by_state.end() && was->second == hash) continue;
      OnceChanges& changes =
          journal_.try_emplace(name, OnceChanges{.last = job_.record.resume_point}).first->second;
      const std::string* const copied = copy_.is_large(name) ? nullptr : copy_.find(name);
      if (plain_code_ran && copied != nullptr) changes.earlier.push_back({changes.last, *copied});
      changes.last = point;
      copy_.retake(*states_.find(name), keeps_large_ && !copy_in_use());
    }
    copy_.add(kOnceJournalState, encode_once_journal(journal_));
  }
  give_up_if_not_keeper();
}

}  // namespace limber
