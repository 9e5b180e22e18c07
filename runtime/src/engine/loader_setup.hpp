#pragma once

#include <optional>
#include <string>

#include "common/job_context.hpp"
#include "engine/participants.hpp"
#include "limber/runtime/loader_options.hpp"

namespace limber {

/// Collective. Checks a training loader's options against the rules, the other ranks and the
/// checkpoint, and returns its record with the options filled in.
LoaderRecord& set_up_loader(const JobContext& job, const Participants& participants,
                            const std::string& name, const LoaderOptions& options,
                            std::optional<std::int64_t> dataset_size);

/// Collective, with size_may_grow. The smallest of the ranks' sizes, which must not have shrunk.
std::int64_t agree_on_grown_size(const JobContext& job, const std::string& name,
                                 const LoaderRecord& state, std::int64_t own);

/// Collective. The same checks for an evaluation loader, which has no record.
void set_up_evaluation(const JobContext& job, const std::string& name, const EvalOptions& options,
                       std::int64_t dataset_size);

}  // namespace limber
