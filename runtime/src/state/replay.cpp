#include "state/replay.hpp"

#include "limber/base/error.hpp"
#include "limber/checkpoint/internal/checksum.hpp"
#include "state/state_copy.hpp"

namespace limber {

bool Replay::reach(const ResumePoint& point) {
  if (!pending()) return false;
  if (point == target_ || point.section > target_.section) {
    end();
    return true;
  }
  if (!held_) hold_all();
  return false;
}

void Replay::end() {
  if (!pending()) return;
  target_ = {};
  arrived_ = true;
  const auto all = std::exchange(held_, std::nullopt);
  if (!all) return;
  for (const auto& [name, held] : *all) {
    const auto state = states_.find(name);
    // Only where it must, since a second load may append or reallocate.
    if (!state || held.hash == 0 || state->hash() == held.hash) continue;
    if (!held.bytes) {
      throw Error(fmt::format(
          "state \"{}\" was changed by code that ran again after the restart, and there was no "
          "memory for the copy that would undo it; put that code in job.once",
          name));
    }
    state->read(*held.bytes);
  }
}

void Replay::begin_again(ResumePoint point) {
  target_ = std::move(point);
  if (pending()) hold_all();
}

void Replay::hold_all() {
  held_.emplace();
  states_.for_each_tracked([this](const TrackedState& state) { note_tracked(state); });
}

void Replay::note_tracked(const TrackedState& state) {
  if (!held_) return;
  std::string bytes;
  const bool fits =
      (state.size <= kSmallStateBytes && state.write_within(bytes, kSmallStateBytes)) ||
      (state.size <= room_for_copies() && state.write_within(bytes, room_for_copies()));
  if (!fits) {
    (*held_)[state.name] = {state.hash()};
    return;
  }
  Checksum checksum;
  checksum.add(bytes);
  (*held_)[state.name] = {checksum.value(), std::move(bytes)};
}

}  // namespace limber
