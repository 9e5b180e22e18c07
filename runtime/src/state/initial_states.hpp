#pragma once

#include "common/job_context.hpp"
#include "state/state_registry.hpp"

namespace limber {

/// The states that init.from and init.states ask for, if any. It changes nothing in the other job.
StateBytes read_initial_states(const JobContext& job);

/// Before a pass or an evaluation. At the job's first, says which of those states have met the
/// trainer's, and throws if none has, since the job would then work from scratch.
void judge_initial_states(const JobContext& job, const StateRegistry& states);

}  // namespace limber
