#pragma once

#include <set>
#include <string>

#include "common/job_context.hpp"
#include "state/state_registry.hpp"

namespace limber {

/// The states that init.from and init.states ask for, if any. It changes nothing in the other job.
StateBytes read_initial_states(const JobContext& job);

/// At the job's first step. Says which of the states `taken` have met the trainer's, and throws if
/// none has, since the job would then train from scratch.
void judge_initial_states(const JobContext& job, const std::set<std::string>& taken,
                          const StateRegistry& states);

}  // namespace limber
