#pragma once

#include "common/environment.hpp"
#include "limber/collective/internal/group_options.hpp"

namespace limber {

/// This rank, the replica count, the job directory and how to find rank 0, as the launcher's
/// variables give them. Throws a UsageError that names a bad variable.
///
/// A coordinator without a host is one that AdaptDL's supervisor has yet to name.
/// In an `elastic` job, a rank beyond the launch's size is one that only joins.
GroupOptions read_launch(const Variables& variables, bool elastic = false);

/// Whether torchrun has started this job with an agent on each of several nodes.
bool has_several_agents(const Variables& variables);

}  // namespace limber
