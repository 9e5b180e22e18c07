#include "state/state_registry.hpp"

#include <nlohmann/json.hpp>

#include "common/names.hpp"
#include "limber/base/internal/check.hpp"

namespace limber {
namespace {

// Lists the ended states, so that a restart on its way past them does not miss them.
constexpr const char* kEndedStates = "limber.ended";

}  // namespace

void StateRegistry::resume_from(StateBytes saved) {
  if (const auto ended = saved.extract(kEndedStates)) {
    ended_before_ = nlohmann::json::parse(ended.mapped());
  }
  unclaimed_ = std::move(saved);
  catching_up_ = true;
}

std::string StateRegistry::add(const std::shared_ptr<TrackedState>& state) {
  const std::string& name = state->name;
  const std::string shown = fmt::format("\"{}\"", name);
  require_plain_name("a state's name", name);
  require(!name.starts_with("limber."), "a state's name", shown, "not begin with \"limber.\"");
  const auto earlier = states_.find(name);
  require(earlier == states_.end() || earlier->second.expired(), "a state's name", shown,
          "differ from those of the states tracked already");

  std::string bytes;
  const std::string tag = fmt::format("job.track(\"{}\")", name);
  const bool may_lack =
      ended_before_.erase(name) > 0 || earlier != states_.end() || state->options.optional;
  if (const auto saved = unclaimed_.find(name); saved != unclaimed_.end()) {
    plane_.barrier(tag);
    state->read(saved->second);
    bytes = std::move(unclaimed_.extract(saved).mapped());
    state->restored = true;
  } else if (catching_up_ && !may_lack) {
    throw UsageError(fmt::format(
        "the checkpoint has no state \"{}\"; if it is new, track it with {{.optional = true}}",
        name));
  } else {
    if (plane_.rank() == 0) state->write(bytes);
    bytes = plane_.broadcast(tag, std::move(bytes));
    if (plane_.rank() != 0) state->read(bytes);
  }
  if (state->options.rollback) {
    state->rollback_copy = bytes;
    any_rollback_ = true;
  }
  states_[name] = state;
  return bytes;
}

void StateRegistry::write_all(StateBytes& states) const {
  StateBytes reusable = std::exchange(states, {});
  // What the trainer has not asked for yet, it may still ask for.
  for (const auto& [name, bytes] : unclaimed_) {
    (states[name] = std::move(reusable[name])).assign(bytes);
  }
  for (const auto& [name, handle] : states_) {
    if (const auto state = handle.lock()) state->write(states[name] = std::move(reusable[name]));
  }
  if (const auto names = ended(); !names.empty())
    states[kEndedStates] = nlohmann::json(names).dump();
}

std::set<std::string> StateRegistry::ended() const {
  std::set<std::string> names = ended_before_;
  for (const auto& [name, handle] : states_) {
    if (handle.expired()) names.insert(name);
  }
  return names;
}

void StateRegistry::copy_for_rollback() {
  if (!any_rollback_) return;
  for (const auto& [name, handle] : states_) {
    const auto state = handle.lock();
    if (state && state->options.rollback) state->write(state->rollback_copy);
  }
}

void StateRegistry::roll_back() {
  for (const auto& [name, handle] : states_) {
    const auto state = handle.lock();
    if (state && state->options.rollback) state->read(state->rollback_copy);
  }
}

}  // namespace limber
