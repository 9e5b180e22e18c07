#include "state/marks.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "limber/checkpoint/internal/checksum.hpp"

namespace limber {
namespace {

// Rank 0, and one that would outlive its node if there is such a rank.
bool keeps_large(const JobContext& job) {
  const std::vector<int>& leaders = job.plane.roster().leaders;
  const auto elsewhere = std::ranges::find_if(leaders, [](int leader) { return leader != 0; });
  const int second = elsewhere == leaders.end() ? 1 : *elsewhere;
  return job.plane.rank() == 0 || job.plane.rank() == second;
}

}  // namespace

Marks::Marks(const JobContext& job, const StateRegistry& states, Telemetry& telemetry)
    : job_(job), states_(states), telemetry_(telemetry), keeps_large_(keeps_large(job)) {}

bool Marks::exact() const {
  return source_ == Source::kCopy ? copy_.missing().empty() : source_ != Source::kAfterStep;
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
}

void Marks::set(const ResumePoint& point) {
  if (frozen_) return;
  // A background save at this very point has made the copy already.
  if (source_ != Source::kLive || job_.record.resume_point != point) reach(point);
  hold(/*may_take_large=*/true);
}

void Marks::hold(bool may_take_large) {
  source_ = job_.directory.empty() ? Source::kNone : Source::kCopy;
  if (source_ == Source::kNone || std::exchange(copy_is_live_, false)) return;
  const Clock::time_point began = Clock::now();
  const std::size_t bytes = states_.size();
  copy_live(keeps_large_ && may_take_large && time_.affords(bytes));
  copy_is_live_ = false;
  time_.charge(exact() ? bytes : 0, began);
  if (!keeps_large_ && !exact()) source_ = Source::kNone;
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

std::optional<std::uint64_t> Marks::fingerprint() {
  if (source_ != Source::kCopy || !exact()) return std::nullopt;
  if (copy_.has_large() && !time_.affords(3 * states_.size())) return std::nullopt;
  return hash_all();
}

std::uint64_t Marks::hash_all() {
  const Clock::time_point began = Clock::now();
  Checksum all;
  all.add(job_.record.resume_point.event);  // which a job.once inside this one may move
  states_.for_each_tracked([&](const TrackedState& state) {
    all.add(state.name);
    all.add(detail::to_bytes(state.hash()));
  });
  time_.charge(0, began);
  return all.value();
}

void Marks::set_if_changed(const ResumePoint& point, std::optional<std::uint64_t> before) {
  if (source_ != Source::kCopy || (before && hash_all() == *before)) return;
  reach(point);
  // Unchanged states may be in the middle of a swap, which only a save that warns may write.
  hold(/*may_take_large=*/before.has_value());
}

}  // namespace limber
