#include "state/initial_states.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "limber/base/internal/check.hpp"
#include "limber/checkpoint/internal/survey.hpp"

namespace limber {
namespace {

bool is_limbers_own(const std::string& name) {
  return name.starts_with("limber.");
}

template <class Names>
std::string listed(const Names& names) {
  return names.empty() ? "none" : fmt::format("\"{}\"", fmt::join(names, "\", \""));
}

}  // namespace

StateBytes read_initial_states(const JobContext& job) {
  const Settings::Init& init = job.settings.init;
  require(!init.from.empty() || init.states.empty(), "init.from", "unset",
          "be given with init.states");
  if (init.from.empty()) return {};
  const std::string from = fmt::format("{:?}", init.from);
  const auto wanted = [&init](const std::string& name) {
    return !is_limbers_own(name) &&
           (init.states.empty() || std::ranges::count(init.states, name) > 0);
  };
  CheckpointSurvey survey = survey_job_or_checkpoint(init.from, wanted);
  if (!survey.refusal.empty()) throw Error("init.from: " + survey.refusal);
  require(survey.newest.has_value(), "init.from", from,
          "be a checkpoint, or a job directory that has one");
  for (const CheckpointReport& report : survey.checkpoints) {
    if (report.health == CheckpointHealth::kGood) break;
    job.log.warn("init.from: skipping the damaged checkpoint {}: {}", report.path.string(),
                 report.problem);
  }

  const CheckpointReport& source = survey.checkpoints.back();
  std::vector<std::string> offered = source.states;
  std::erase_if(offered, is_limbers_own);
  for (const std::string& name : init.states) {
    require(survey.newest->states.contains(name), "a name in init.states",
            fmt::format("{:?}", name),
            fmt::format("be a state of {}, which has {}", from, listed(offered)));
  }
  require(!offered.empty(), "init.from", from, "be a job that tracked some state");
  job.log.info("init.from: reading step {} from {}", source.step, source.path.string());
  return std::move(survey.newest->states);
}

void judge_initial_states(const JobContext& job, const StateRegistry& states) {
  std::set<std::string>& taken = job.record.initial_states;
  if (taken.empty()) return;
  std::vector<std::string> used;
  std::vector<std::string> unused;
  for (const std::string& name : taken) {
    (states.find(name) || states.has_ended(name) ? used : unused).push_back(name);
  }
  std::vector<std::string> fresh;
  states.for_each_tracked([&](const TrackedState& state) {
    if (!taken.contains(state.name)) fresh.push_back(state.name);
  });
  if (used.empty()) {
    throw UsageError(
        fmt::format("init.from has given {}, but at its first loop over data the trainer tracks "
                    "{}; states are matched "
                    "by name",
                    listed(unused), listed(fresh)));
  }
  taken.clear();
  job.job_log.info("init.from has given {}; starting afresh: {}", listed(used), listed(fresh));
  if (unused.empty()) return;
  job.job_log.warn(
      "init.from has also given {}, which the trainer does not track so far; that stays in every "
      "checkpoint, unless init.states leaves it out",
      listed(unused));
}

}  // namespace limber
