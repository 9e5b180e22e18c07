#include "state/state_registry.hpp"

#include <nlohmann/json.hpp>

#include "common/names.hpp"
#include "limber/base/internal/check.hpp"
#include "limber/base/internal/free_memory.hpp"

namespace limber {
namespace {

// Lists the ended states, so that a restart on its way past them does not miss them.
constexpr const char* kEndedStates = "limber.ended";

TrackedState fixed_state(const std::string& name, const std::string& bytes) {
  return {
      .name = name, .save = [&bytes](std::ostream& out) { out << bytes; }, .size = bytes.size()};
}

}  // namespace

void StateRegistry::resume_from(SharedBytes saved) {
  if (const auto ended = saved.extract(kEndedStates)) {
    ended_before_ = nlohmann::json::parse(*ended.mapped());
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
    state->read(*saved->second);
    state->size = saved->second->size();
    if (saved->second.use_count() == 1) bytes = std::move(*saved->second);
    unclaimed_.erase(saved);
    state->restored = true;
  } else if (catching_up_ && !may_lack) {
    throw UsageError(fmt::format(
        "the checkpoint has no state \"{}\"; if it is new, track it with {{.optional = true}}",
        name));
  } else {
    bytes = take_from_rank_0(*state, tag);
  }
  if (state->options.rollback) {
    state->write(state->rollback_copy);
    any_rollback_ = true;
  }
  states_[name] = state;
  return bytes;
}

std::string StateRegistry::take_from_rank_0(const TrackedState& state, const std::string& tag) {
  const bool source = plane_.rank() == 0;
  if (source) state.measure();
  if (plane_.size() == 1) return {};

  // Each rank would hold a copy, and two as it grows. Ranks that agree already need none.
  const bool tight = source && state.size > kSmallStateBytes &&
                     free_memory() < 2 * state.size * plane_.neighbours().size();
  if (!plane_.broadcast(tag, tight ? "tight" : "").empty()) {
    const std::vector<std::string> hashes = plane_.allgather(tag, detail::to_bytes(state.hash()));
    if (std::ranges::count(hashes, hashes.front()) == plane_.size()) return {};
  }
  std::string bytes;
  if (source) state.write(bytes);
  bytes = plane_.broadcast(tag, std::move(bytes));
  if (!source) state.read(bytes);
  state.size = bytes.size();
  return bytes;
}

void StateRegistry::for_each_tracked(const Visitor& visit) const {
  for (const auto& [name, handle] : states_) {
    if (const auto state = handle.lock()) visit(*state);
  }
}

void StateRegistry::for_each_saved(const Visitor& visit) const {
  // What the trainer has not asked for yet, it may still ask for.
  for (const auto& [name, bytes] : unclaimed_) visit(fixed_state(name, *bytes));
  for_each_tracked(visit);
  if (const auto names = ended(); !names.empty()) {
    visit(fixed_state(kEndedStates, nlohmann::json(names).dump()));
  }
}

std::shared_ptr<const TrackedState> StateRegistry::find(const std::string& name) const {
  const auto found = states_.find(name);
  return found == states_.end() ? nullptr : found->second.lock();
}

std::size_t StateRegistry::size() const {
  std::size_t bytes = 0;
  for (const auto& [name, unclaimed] : unclaimed_) bytes += unclaimed->size();
  for_each_tracked([&](const TrackedState& state) { bytes += state.size; });
  return bytes;
}

bool StateRegistry::has_ended(const std::string& name) const {
  return ended_before_.contains(name) || (states_.contains(name) && !find(name));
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
