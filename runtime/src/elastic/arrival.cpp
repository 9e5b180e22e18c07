// How a process that belongs to no group finds one.

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "common/signals.hpp"
#include "elastic/membership.hpp"
#include "limber/base/internal/check.hpp"

namespace limber {
namespace {

const char* obstacle(const ElasticRoster& roster, bool reaches_all) {
  if (!reaches_all) return "some of the job's ranks cannot be reached";
  return std::ssize(roster.members) >= roster.max_replicas ? "the job has its elastic.max_replicas"
                                                           : "the job has begun no step or epoch";
}

}  // namespace

// Another launch of the same program is the user's wish to run it again.
bool Membership::finished(const ElasticStatus& status) const {
  return status.roster && status.ending == exit_code::kFinished &&
         status.roster->program == program_ &&
         (launch_.launch_id.empty() || launch_.launch_id == status.roster->launch_id);
}

// Whether any member lives, be it out of this process's reach.
bool Membership::runs(const ElasticStatus& status) {
  if (!status.roster) return false;
  // A launch that is starting may be this rank's own.
  if (status.roster->members.empty()) {
    return launch_.rank == 0 && Lease::is_renewed(directory_.locate());
  }
  watch(*status.roster);
  for (const auto began = Clock::now(); !stop_signalled(); pause_since(began)) {
    if (count(*status.roster, Reach::kAnswers) > 0) return true;
    if (count(*status.roster, Reach::kUnknown) == 0) break;
  }
  return Lease::is_renewed(directory_.locate()) || read_status().generation != status.generation;
}

Membership::Next Membership::arrive() {
  const bool enough = launch_.size >= *settings_.elastic.min_replicas;
  bool announced = false;
  for (const auto began = Clock::now(); !stop_signalled(); pause_since(began)) {
    const ElasticStatus status = read_status();
    if (finished(status)) {
      log_.info("the job in {} has finished; to run it again, set a new LIMBER_LAUNCH_ID",
                launch_.directory.string());
      return exit_code::kFinished;
    }
    const bool running = runs(status);
    if (read_status().generation != status.generation) continue;
    if (running && !status.ending) {
      const std::optional<int> code = await_admission();
      return settle(code, /*placed=*/true, /*objects=*/false);
    }
    if (!running && enough && launch_.rank < launch_.size) return begin_job();
    if (Clock::now() > start_deadline_) {
      log_.error("found no job to join within {} s", settings_.timeout.start);
      return exit_code::kRestart;
    }
    if (!running && !std::exchange(announced, true)) {
      log_.info("waiting for a job to join, since {}",
                enough ? "this rank is beyond the launch's size"
                       : "the launch is smaller than elastic.min_replicas");
    }
  }
  return exit_code::kStopped;
}

void Membership::require_vacant() {
  const ElasticStatus status = read_status();
  if (status.ending || !runs(status)) return;
  throw UsageError(
      fmt::format("{} is in use by a running job; to join it, set elastic.min_replicas too",
                  launch_.directory.string()));
}

Membership::Next Membership::begin_job() {
  const std::int64_t most = settings_.elastic.max_replicas.value_or(kMaxElasticReplicas);
  require(launch_.size <= most, "the number of replicas", launch_.size,
          fmt::format("be at most {} (elastic.max_replicas)", most));
  reception_.watch({});
  roster_ = {
      .program = program_,
      .launch_id = launch_.launch_id,
      .min_replicas = static_cast<int>(*settings_.elastic.min_replicas),
      .max_replicas = static_cast<int>(settings_.elastic.max_replicas.value_or(launch_.size))};
  GroupOptions options = launch_;
  // The others may have begun without this process, which can then only join them.
  options.overtaken = [this, before = read_status(), due = Clock::now()]() mutable {
    if (Clock::now() < due) return false;
    due = deadline_after(Seconds(0.05));
    const ElasticStatus now = read_status();
    const bool seen =
        now.generation == before.generation && before.roster && !before.roster->members.empty();
    return !seen && now.roster && !now.roster->members.empty();
  };
  return options;
}

void Membership::require_same_program(const ElasticRoster& roster) const {
  std::vector<std::string> differing;
  for (const auto& [name, hash] : program_) {
    const auto theirs = roster.program.find(name);
    if (theirs == roster.program.end() || theirs->second != hash) differing.push_back(name);
  }
  if (differing.empty()) return;
  throw UsageError(
      fmt::format("cannot join the job that runs in {}: this process differs in its {}",
                  launch_.directory.string(), fmt::join(differing, ", ")));
}

// Returns the exit code, unless it has been given a place.
std::optional<int> Membership::await_admission() {
  held_ = {};
  lease_.reset();
  self_.newcomer = true;
  log_.info("asking to join the job in {}", launch_.directory.string());
  const auto began = Clock::now();
  auto asked = began;
  bool announced = false;
  for (std::uint64_t watched = 0; !stop_signalled(); pause_since(asked)) {
    const ElasticStatus status = read_status();
    if (status.roster && status.roster->rank_of(id())) {
      adopt(status);
      return std::nullopt;
    }
    if (!status.roster || status.ending) {
      const int code = status.ending.value_or(exit_code::kRestart);
      log_.info("the job has {} without this process", code == 0 ? "finished" : "ended");
      return code == exit_code::kFinished || code == exit_code::kStopped ? code
                                                                         : exit_code::kRestart;
    }
    const ElasticRoster& roster = *status.roster;
    const auto size = static_cast<int>(roster.members.size());
    if (size > 0 && std::exchange(watched, status.generation) != status.generation) {
      require_same_program(roster);
      watch(roster);
      asked = Clock::now();
      const auto elsewhere = [&](const Member& m) { return m.contact.node != self_.contact.node; };
      if (std::ranges::any_of(roster.members, elsewhere)) {
        GenerationNotes(directory_.locate(), status.generation).post(kRemoteNote, "");
      }
    }
    // Only one who could work with every member may interrupt them.
    const bool reaches_all = count(roster, Reach::kAnswers) + count(roster, Reach::kGone) == size;
    reception_.knock(reaches_all ? encode(self_) : "");
    if (seconds_since(asked) > 1 && !std::exchange(announced, true)) {
      log_.info("waiting for a place, since {}", obstacle(roster, reaches_all));
    }
    if (count(roster, Reach::kGone) == size && !Lease::held_generation(directory_.locate()) &&
        read_status().generation == status.generation) {
      log_.error("the job has lost all its ranks");
      return exit_code::kRestart;
    }
    if (seconds_since(began) > settings_.timeout.start) {
      log_.error("could not join within {} s, since {}", settings_.timeout.start,
                 obstacle(roster, reaches_all));
      return exit_code::kRestart;
    }
  }
  return exit_code::kStopped;
}

}  // namespace limber
