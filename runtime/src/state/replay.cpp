#include "state/replay.hpp"

#include "limber/base/error.hpp"
#include "limber/checkpoint/internal/checksum.hpp"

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
  auto all = std::exchange(held_, std::nullopt);
  if (!all) return;
  for (auto& [name, held] : *all) {
    const auto state = states_.find(name);
    if (!state || held.hash == 0) continue;
    // Only where it must, since a second load may append or reallocate.
    const bool changed = state->hash() != held.hash;
    if (changed && !held.bytes) {
      throw Error(fmt::format(
          "state \"{}\" was changed by code that ran again after the restart, and there was no "
          "memory for the copy that would undo it; put that code in job.once",
          name));
    }
    if (changed) state->read(*held.bytes);
    if (held.borrowed && held.bytes) copy_.reserve(*state, std::move(*held.bytes));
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
  std::string bytes = copy_.lend(state.name);
  const bool borrowed = !bytes.empty();
  const auto fits_in = [&](std::size_t room) {
    return state.size <= room && state.write_within(bytes, room);
  };
  const bool fits = fits_in(kSmallStateBytes) || fits_in(bytes.size() + room_for_copies());
  if (!fits) {
    (*held_)[state.name] = {state.hash()};
    return;
  }
  Checksum checksum;
  checksum.add(bytes);
  (*held_)[state.name] = {checksum.value(), std::move(bytes), borrowed};
}

}  // namespace limber
