#include "state/program_position.hpp"

#include <algorithm>

#include "common/sampler.hpp"
#include "limber/base/internal/check.hpp"

namespace limber {
namespace {

constexpr std::string_view kPerEpoch = "epoch:";

}  // namespace

ProgramPosition::ProgramPosition(JobRecord& record, std::optional<std::int64_t> step_limit,
                                 Logger log)
    : record_(record), step_limit_(step_limit), log_(std::move(log)), first_step_(record.step) {
  for (const auto& [name, loader] : record.loaders) {
    const int passes = loader.passes_done + (loader.position > 0 ? 1 : 0);
    if (passes == 0) continue;
    passes_ahead_[name] = passes;
    with_passes_.insert(name);
  }
}

bool ProgramPosition::at_rest() const {
  return !in_loop() && record_.step > 0 &&
         std::ranges::all_of(with_passes_, [this](const std::string& name) {
           return record_.loaders.at(name).position == 0;
         });
}

bool ProgramPosition::caught_up() const {
  return section_ > record_.section || (!replaying() && passes_ahead_.empty());
}

bool ProgramPosition::open_loop(Goal goal) {
  if (in_loop()) throw UsageError("a loop over the job's epochs cannot be inside another");
  refuse_inside_once("a loop over the job's epochs");
  const bool again = std::exchange(loop_suspended_, false) && record_.section < section_;
  if (again) section_ -= 2;
  goal_ = goal;
  ++section_;
  passes_begun_.clear();
  return again && record_.epoch_begun;
}

void ProgramPosition::note_empty_loop() {
  if (goal_->epochs == 0 || (section_ > record_.section && at_step_limit())) return;
  const std::string call =
      fmt::format("job.{}epochs({})", goal_->effective ? "effective_" : "", goal_->epochs);
  if (section_ > record_.section && !record_.finish_reason) {
    log_.warn(
        "{} yields nothing, since epochs count over the job's life and {} are done; for that many "
        "more, as in another fold, pass the sum of the counts of this loop and those before it",
        call, record_.epoch);
  } else if (section_ > record_.section && any_epoch_) {
    log_.warn(
        "{} yields nothing, since job.finish has ended the whole job; to end one loop, use break",
        call);
  } else if (record_.finish_reason) {
    why_nothing_ran_ = fmt::format(
        "it has finished ({}); to train again, use another job directory", *record_.finish_reason);
  } else if (at_step_limit()) {
    why_nothing_ran_ = fmt::format("it is at step {}; raise limit.steps to go on", record_.step);
  } else if (replaying()) {
    why_nothing_ran_ = "its loop has ended for good; to train again, use another job directory";
  } else {
    why_nothing_ran_ =
        fmt::format("{} is done; ask for more epochs to go on, or use another job directory", call);
  }
}

bool ProgramPosition::has_epoch() const {
  if (replaying() || at_step_limit()) return false;
  if (record_.epoch_begun && goal_->effective) return true;  // its body must finish
  if (!goal_->effective && record_.epoch >= goal_->epochs) return false;
  return record_.epoch_begun || wants_step();
}

void ProgramPosition::begin_epoch() {
  move_record_to(section_);
  done_before_epoch_ = record_.epoch_begun ? std::nullopt : std::optional(epochs_done());
  record_.epoch_begun = true;
  any_epoch_ = true;
}

void ProgramPosition::require_progress() const {
  if (!goal_->effective || !wants_step() || !done_before_epoch_) return;
  if (epochs_done() > *done_before_epoch_) return;
  throw UsageError(fmt::format(
      "epoch {} brought job.effective_epochs no nearer its end: each epoch must update the model, "
      "through DataLoaders whose names stay the same",
      record_.epoch));
}

void ProgramPosition::end_epoch() {
  if (cut_short_) return;
  ++record_.epoch;
  record_.epoch_begun = false;
  std::erase_if(record_.done_once,
                [](const std::string& key) { return key.starts_with(kPerEpoch); });
  clear_passes();
}

void ProgramPosition::close_loop(bool for_good) {
  last_fraction_ = fraction_done();
  const bool wants_more = goal_->effective ? !goal_reached() : record_.epoch < goal_->epochs;
  if (!for_good && !replaying() && at_step_limit() && wants_more) cut_short_ = true;
  goal_.reset();
  ++section_;
  passes_begun_.clear();
  if (for_good && !cut_short_) move_record_to(section_);
}

void ProgramPosition::suspend_loop() {
  const bool was_cut_short = cut_short_;
  close_loop(false);
  cut_short_ = was_cut_short;
  loop_suspended_ = true;
}

// A program with no loop at all may have come only to read the states.
void ProgramPosition::end_program(bool went_on) {
  if (replaying() && section_ > 0) {
    throw UsageError(
        "the program ended before the place where its checkpoint was taken: every launch must "
        "reach the same loops over epochs, which skip by themselves what is done");
  }
  if (!passes_begun_.empty()) warn_of_missed_passes();
  if (!went_on && !why_nothing_ran_.empty() && record_.step == first_step_ && !any_epoch_) {
    log_.warn("the job trained nothing in this launch: {}", why_nothing_ran_);
  }
}

bool ProgramPosition::begin_pass(const std::string& loader) {
  refuse_inside_once(fmt::format("a pass of loader \"{}\"", loader));
  if (replaying()) {
    return false;
  }
  if (section_ > record_.section && at_step_limit()) {
    cut_short_ = true;
    return false;
  }
  move_record_to(section_);
  if (const auto ahead = passes_ahead_.find(loader);
      ahead != passes_ahead_.end() && --ahead->second == 0) {
    passes_ahead_.erase(ahead);
  }
  LoaderRecord& state = record_.loaders.at(loader);
  state.section = section_;
  with_passes_.insert(loader);
  return passes_begun_[loader]++ >= state.passes_done;
}

bool ProgramPosition::wants_step() const {
  return !record_.finish_reason && !at_step_limit() && !goal_reached();
}

void ProgramPosition::end_pass(const std::string& loader, bool by_trainer) {
  LoaderRecord& state = record_.loaders.at(loader);
  if (cut_short_ || (!by_trainer && at_step_limit() && state.left_of(1) > 0)) {
    cut_short_ = true;
    return;
  }
  ++state.passes_done;
  state.position = 0;
}

std::uint64_t ProgramPosition::pass_seed(const std::string& loader) const {
  std::uint64_t seed = derive_seed(record_.seed, loader);
  for (const int label : {record_.section, record_.epoch, record_.loaders.at(loader).passes_done}) {
    seed = derive_seed(seed, label);
  }
  return seed;
}

std::string ProgramPosition::once_key(const std::string& name) const {
  return std::string(in_loop() ? kPerEpoch : "job:") + name;
}

void ProgramPosition::run_once(const std::string& name, const std::function<void()>& action) {
  const std::optional<std::string> outer = std::exchange(running_once_, name);
  try {
    action();
  } catch (...) {
    running_once_ = outer;
    throw;
  }
  running_once_ = outer;
}

ResumePoint ProgramPosition::next_pass(const std::string& loader) const {
  const auto begun = passes_begun_.find(loader);
  return point(
      fmt::format("pass {} of {}", begun == passes_begun_.end() ? 0 : begun->second, loader));
}

// Loops and passes are recognised by their order, which skipping one would change.
void ProgramPosition::refuse_inside_once(std::string_view what) const {
  if (!running_once_) return;
  throw UsageError(fmt::format(
      "{} cannot be inside job.once(\"{}\"); a restart skips it by itself once it is done", what,
      *running_once_));
}

void ProgramPosition::warn_of_missed_passes() {
  for (const auto& [loader, passes] : std::exchange(passes_ahead_, {})) {
    log_.warn(
        "the checkpoint knows of {} more passes of loader \"{}\" than this launch has reached, so "
        "samples may be lost; every launch must reach the same passes",
        passes, loader);
  }
}

double ProgramPosition::fraction_done() const {
  if (!goal_) return last_fraction_;
  return goal_->epochs > 0 ? std::min(1.0, epochs_done() / goal_->epochs) : 1;
}

bool ProgramPosition::goal_reached() const {
  return goal_ && goal_->effective && epochs_done() >= goal_->epochs;
}

// The loop's loaders count in proportion to their sizes. In the first epoch, one that has not been
// used yet is taken to be among them.
double ProgramPosition::epochs_done() const {
  double size = 0;
  double done = 0;
  bool any_sized = false;
  for (const auto& [name, loader] : record_.loaders) {
    const std::optional<std::int64_t> pass = loader.pass_size();
    if (!pass) continue;
    any_sized = true;
    if (loader.section ? *loader.section != section_ : record_.epoch > 0) continue;
    size += static_cast<double>(*pass);
    const std::int64_t used = loader.passes_done > 0 ? *pass : std::min(loader.position, *pass);
    done += goal_->effective ? loader.effective_samples : static_cast<double>(used);
  }
  if (!any_sized && goal_->effective && (record_.epoch > 0 || !record_.loaders.empty())) {
    throw UsageError(
        "job.effective_epochs needs a DataLoader, whose size defines an epoch; with a stream, set "
        "steps_per_epoch, or call job.finish once job.progress() is far enough");
  }
  return (goal_->effective ? 0 : record_.epoch) + (size > 0 ? done / size : 0);
}

void ProgramPosition::move_record_to(int section) {
  if (record_.section == section) return;
  record_.section = section;
  clear_passes();
}

void ProgramPosition::clear_passes() {
  warn_of_missed_passes();
  passes_begun_.clear();
  for (const std::string& name : std::exchange(with_passes_, {})) {
    LoaderRecord& loader = record_.loaders.at(name);
    loader.passes_done = 0;
    loader.position = 0;
  }
}

}  // namespace limber
