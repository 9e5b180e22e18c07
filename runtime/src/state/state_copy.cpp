#include "state/state_copy.hpp"

#include "limber/base/internal/free_memory.hpp"
#include "limber/base/internal/huge_pages.hpp"

namespace limber {
namespace {

// When a state is tracked, the trainer has yet to make its gradients and activations.
constexpr std::size_t kAmpleTimesState = 8;

}  // namespace

std::size_t room_for_copies() {
  return free_memory() / 4 * 3;
}

void StateCopy::reserve(const TrackedState& state, std::string bytes) {
  if (state.size <= kSmallStateBytes || large_.use_count() > 1) return;
  if (large_->states.contains(state.name)) return;
  if (free_memory() / kAmpleTimesState < state.size) return;
  reserve_in_huge_pages(bytes, state.size);
  bytes.resize(state.size);
  large_->states.try_emplace(state.name, std::move(bytes));
}

std::string StateCopy::lend(const std::string& name) {
  if (large_.use_count() > 1) return {};
  auto entry = large_->states.extract(name);
  return entry ? std::move(entry.mapped()) : std::string();
}

void StateCopy::take(bool with_large) {
  StateBytes reusable = std::exchange(small_, {});
  large_names_.clear();
  std::size_t room = kSmallStateBytes;
  states_.for_each_saved([&](const TrackedState& state) {
    std::string bytes = std::move(reusable[state.name]);
    if (state.size <= room && state.write_within(bytes, room)) {
      room -= bytes.size();
      small_[state.name] = std::move(bytes);
    } else {
      large_names_.insert(state.name);
    }
  });
  missing_ = large_names_;
  if (with_large) take_large();
}

void StateCopy::take_large() {
  if (large_.use_count() > 1) large_ = std::make_shared<Snapshot>();
  StateBytes& buffers = large_->states;
  std::erase_if(buffers, [&](const auto& entry) { return !large_names_.contains(entry.first); });
  if (large_names_.empty()) return;
  std::size_t room = room_for_copies();
  for (const auto& [name, bytes] : buffers) room += bytes.size();
  if (states_.size() > room) return;

  bool fits = true;
  states_.for_each_saved([&](const TrackedState& state) {
    if (!fits || !large_names_.contains(state.name)) return;
    fits = state.write_within(buffers[state.name], room);
    if (fits) room -= state.size;
  });
  fits ? missing_.clear() : buffers.clear();
}

void StateCopy::retake(const TrackedState& state, bool with_large) {
  const std::string& name = state.name;
  if (!is_large(name) && state.write_within(small_[name], kSmallStateBytes)) return;
  small_.erase(name);
  large_names_.insert(name);
  if (with_large && missing_.empty()) {
    std::string& bytes = large_->states[name];
    if (state.write_within(bytes, bytes.size() + room_for_copies())) return;
  }
  distrust_large();
}

const std::string* StateCopy::find(const std::string& name) const {
  if (is_large(name)) return missing_.empty() ? &large_->states.at(name) : nullptr;
  const auto found = small_.find(name);
  return found == small_.end() ? nullptr : &found->second;
}

std::shared_ptr<Snapshot> StateCopy::share() {
  if (!has_large()) return std::make_shared<Snapshot>(Snapshot{.states = small_});
  for (const auto& [name, bytes] : small_) large_->states[name] = bytes;
  // A state that was tracked after the copy may have a buffer already.
  std::erase_if(large_->states, [&](const auto& entry) {
    return !small_.contains(entry.first) && !large_names_.contains(entry.first);
  });
  return large_;
}

void StateCopy::emit(const BackgroundSaver::Emit& emit) const {
  for (const auto& [name, bytes] : small_) emit(name, bytes);
  if (missing_.empty()) {
    for (const std::string& name : large_names_) emit(name, large_->states.at(name));
    return;
  }
  states_.for_each_saved([&](const TrackedState& state) {
    if (!missing_.contains(state.name)) return;
    state.stream([&](std::string_view part) { emit(state.name, part); });
  });
}

}  // namespace limber
