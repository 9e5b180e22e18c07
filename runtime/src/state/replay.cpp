#include "state/replay.hpp"

#include <algorithm>

#include "limber/base/error.hpp"

namespace limber {

void Replay::resume(ResumePoint saved_at, OnceJournal journal) {
  target_ = std::move(saved_at);
  journal_ = std::move(journal);
}

void Replay::begin_again(ResumePoint point) {
  target_ = std::move(point);
  if (pending()) begin_rerun();
}

bool Replay::reach(const ResumePoint& point) {
  if (!pending()) return false;
  if (point != target_ && point.section <= target_.section) {
    if (!rerunning_) begin_rerun();
    return false;
  }
  const ResumePoint mark = target_;
  arrive();
  skip_once(mark);
  return true;
}

void Replay::begin_rerun() {
  rerunning_ = true;
  states_.for_each_tracked([this](const TrackedState& state) { hold(state); });
}

void Replay::arrive() {
  target_ = {};
  arrived_ = true;
  rerunning_ = false;
  while (!held_.empty()) put_back(std::string(held_.begin()->first));
  states_.for_each_tracked([this](const TrackedState& state) { note_tracked(state); });
}

void Replay::skip_once(const ResumePoint& point) {
  if (!arrived_) return;
  std::erase_if(journal_, [&](const auto& entry) {
    const auto& [name, changes] = entry;
    const auto earlier = std::ranges::find(changes.earlier, point, &OnceChanges::Earlier::point);
    if (const auto state = states_.find(name); state && earlier != changes.earlier.end()) {
      state->read(earlier->bytes);
      rewound_[name] = state->hash();
    }
    if (changes.last != point) return false;
    put_back(name);
    rewound_.erase(name);
    return true;
  });
}

void Replay::end() {
  if (pending()) arrive();
  for (const auto& [name, hash] : std::exchange(rewound_, {})) {
    if (const auto state = states_.find(name); state && state->hash() != hash) {
      log_.warn(
          "the checkpoint has state \"{}\" as a job.{} left it, which this launch has not reached, "
          "so later changes to it are lost; every launch must reach the same calls",
          name, journal_.at(name).last.event);
    }
    put_back(name);
  }
  journal_.clear();
  held_.clear();
}

void Replay::note_tracked(const TrackedState& state) {
  if (rerunning_ || (arrived_ && journal_.contains(state.name))) hold(state);
}

void Replay::hold(const TrackedState& state) {
  if (const std::shared_ptr<Snapshot>& snapshot = restored_.snapshot) {
    const auto found = snapshot->states.find(state.name);
    if (found != snapshot->states.end() && state.equals(found->second)) {
      held_[state.name] = {{snapshot, &found->second}};
      return;
    }
  }
  std::string bytes = copy_.lend(state.name);
  const bool borrowed = !bytes.empty();
  const auto fits_in = [&](std::size_t room) {
    return state.size <= room && state.write_within(bytes, room);
  };
  if (fits_in(kSmallStateBytes) || fits_in(bytes.size() + room_for_copies())) {
    held_[state.name] = {.bytes = std::make_shared<std::string>(std::move(bytes)),
                         .borrowed = borrowed};
  } else {
    held_[state.name] = {.hash = state.hash()};
  }
}

void Replay::put_back(const std::string& name) {
  auto entry = held_.extract(name);
  const auto state = states_.find(name);
  if (!entry || !state) return;
  const Held& held = entry.mapped();
  // Only where it must, since a second load may append or reallocate.
  const bool changed =
      held.bytes ? !state->equals(*held.bytes) : held.hash != 0 && state->hash() != held.hash;
  if (changed && !held.bytes) {
    throw Error(fmt::format(
        "state \"{}\" was changed by code that ran again after the restart, and there was no "
        "memory for the copy that would undo it; put that code in job.once",
        name));
  }
  if (changed) state->read(*held.bytes);
  if (held.borrowed) copy_.reserve(*state, std::move(*held.bytes));
}

}  // namespace limber
