#include "engine/once_runner.hpp"

#include "limber/runtime/run.hpp"

namespace limber {

void OnceRunner::run(const std::string& name, const std::function<void()>& action) {
  const std::string key = position_.once_key(name);
  const ResumePoint point = position_.point(fmt::format("once(\"{}\")", name));
  if (job_.record.done_once.contains(key)) {
    if (!replay_.awaits_once()) return;
    const auto before = marks_.hash_before_once();
    replay_.skip_once(point);
    marks_.note_once(point, before);
    return;
  }
  // The epoch has not come this far: the step limit has only let its body run out.
  if (position_.in_loop() && position_.cut_short()) return;

  const bool between_steps = stops_.phase() == Phase::kBetweenSteps;
  const int epoch = position_.in_loop() ? job_.record.epoch : -1;
  const auto [entry, is_new] = attempts_.try_emplace(key, Attempt{epoch});
  Attempt& attempt = entry->second;
  if (!is_new && attempt.epoch == epoch) {
    if (attempt.ended) return;
    // The other ranks have heard of its first failure, and have gone on.
    position_.run_once(name, action);
    attempt.ended = true;
    if (marks_.frozen()) return;
    job_.record.done_once.insert(key);
    if (between_steps) marks_.note_once(point, attempt.before);
    return;
  }

  attempt = {epoch};
  if (between_steps) attempt.before = marks_.hash_before_once();
  if (!ran_everywhere(name, action, attempt) || marks_.frozen()) return;
  job_.record.done_once.insert(key);
  if (!between_steps) return;
  marks_.note_once(point, std::exchange(attempt.before, std::nullopt));
  // After the last loop no other save would record it.
  if (position_.at_rest() && !replay_.rerunning() && !replay_.awaits_once()) {
    checkpointer_.save_at_rest(fmt::format("job.once(\"{}\")", name),
                               /*live=*/marks_.source() != Marks::Source::kCopy);
  }
}

// A rank that fails does not wait, since the others may be in a collective of the action.
bool OnceRunner::ran_everywhere(const std::string& name, const std::function<void()>& action,
                                Attempt& attempt) {
  const auto tell = [&](std::string failure) {
    return job_.plane.start(
        Lane::kOnce, fmt::format("the end of job.once(\"{}\"), which every rank must call", name),
        std::move(failure), [](std::string& all, std::string_view one) {
          if (all.empty()) all = one;
        });
  };
  try {
    position_.run_once(name, action);
  } catch (const Interrupt&) {
    throw;
  } catch (...) {
    std::ignore = tell("failed");
    throw;
  }
  attempt.ended = true;
  return job_.plane.wait(*tell("")).empty();
}

}  // namespace limber
