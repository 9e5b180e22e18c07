#pragma once

#include "engine/process.hpp"
#include "limber/runtime/job.hpp"

namespace limber {

/// One group's life, from finding the peers to the end of the trainer. It logs what goes wrong.
GroupOutcome run_group(Process& process, GroupOptions group,
                       const std::function<void(Job&)>& trainer);

Logger logger_for(const GroupOptions& group, const Settings& settings);
int exit_code_of(const std::exception& error);

}  // namespace limber
