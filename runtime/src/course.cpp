#include "course.hpp"

#include <algorithm>

#include "limber/base/internal/check.hpp"
#include "sampler.hpp"

namespace limber {
namespace {

constexpr std::string_view kPerEpoch = "epoch:";

}  // namespace

void Course::open_loop(Goal goal) {
  if (in_loop()) throw UsageError("a loop over the job's epochs cannot be inside another");
  goal_ = goal;
  ++section_;
  passes_begun_.clear();
}

bool Course::has_epoch() const {
  if (replaying() || at_step_limit()) return false;
  if (record_.epoch_begun && goal_->effective) return true;  // its body must finish
  if (!goal_->effective && record_.epoch >= goal_->epochs) return false;
  return record_.epoch_begun || wants_step();
}

void Course::begin_epoch() {
  move_record_to(section_);
  record_.epoch_begun = true;
}

void Course::end_epoch() {
  if (pass_cut_short_) return;
  ++record_.epoch;
  record_.epoch_begun = false;
  std::erase_if(record_.done_once,
                [](const std::string& key) { return key.starts_with(kPerEpoch); });
  clear_passes();
}

void Course::close_loop(bool for_good) {
  last_fraction_ = fraction_done();
  goal_.reset();
  ++section_;
  passes_begun_.clear();
  if (for_good && !pass_cut_short_) move_record_to(section_);
}

bool Course::begin_pass(const std::string& loader) {
  if (replaying() || (section_ > record_.section && at_step_limit())) return false;
  move_record_to(section_);
  return passes_begun_[loader]++ >= record_.loaders.at(loader).passes_done;
}

bool Course::wants_step() const {
  return !record_.finish_reason && !at_step_limit() && !goal_reached();
}

void Course::end_pass(const std::string& loader) {
  LoaderRecord& state = record_.loaders.at(loader);
  if (at_step_limit() && state.position != state.dataset_size) {
    pass_cut_short_ = true;
    return;
  }
  ++state.passes_done;
  state.position = 0;
}

std::uint64_t Course::pass_seed(const std::string& loader) const {
  std::uint64_t seed = derive_seed(record_.seed, loader);
  for (const int label : {record_.section, record_.epoch, record_.loaders.at(loader).passes_done}) {
    seed = derive_seed(seed, label);
  }
  return seed;
}

std::string Course::once_key(const std::string& name) const {
  return std::string(in_loop() ? kPerEpoch : "job:") + name;
}

double Course::fraction_done() const {
  if (!goal_) return last_fraction_;
  return goal_->epochs > 0 ? std::min(1.0, epochs_done() / goal_->epochs) : 1;
}

bool Course::goal_reached() const {
  return goal_ && goal_->effective && epochs_done() >= goal_->epochs;
}

// Loaders count in proportion to their sizes.
double Course::epochs_done() const {
  double size = 0;
  double done = 0;
  for (const auto& [name, loader] : record_.loaders) {
    if (!loader.dataset_size) continue;
    size += static_cast<double>(*loader.dataset_size);
    const std::int64_t used = loader.passes_done > 0 ? *loader.dataset_size : loader.position;
    done += goal_->effective ? loader.effective_samples : static_cast<double>(used);
  }
  if (size == 0 && goal_->effective && (record_.epoch > 0 || !record_.loaders.empty())) {
    throw UsageError(
        "job.effective_epochs needs a DataLoader, whose size defines an epoch; with a "
        "stream, call job.finish once job.progress() is far enough");
  }
  return (goal_->effective ? 0 : record_.epoch) + (size > 0 ? done / size : 0);
}

void Course::move_record_to(int section) {
  if (record_.section == section) return;
  record_.section = section;
  clear_passes();
}

void Course::clear_passes() {
  passes_begun_.clear();
  for (auto& [name, loader] : record_.loaders) {
    loader.passes_done = 0;
    loader.position = 0;
  }
}

}  // namespace limber
