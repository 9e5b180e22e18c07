#pragma once

#include <optional>
#include <string>

#include "adaptdl/http_client.hpp"
#include "common/environment.hpp"
#include "limber/base/internal/logger.hpp"
#include "limber/collective/internal/group_options.hpp"

namespace limber {

/// The HTTP service through which AdaptDL's scheduler talks to its jobs.
struct SupervisorClient {
  HttpUrl url;
  std::string job;  ///< "namespace/name", escaped.
  int group = 0;    ///< The number of this launch.
};

/// Nothing outside an AdaptDL cluster. Throws a UsageError that names a bad variable.
std::optional<SupervisorClient> read_supervisor(const Variables& variables);

/// Asks the supervisor where rank 0 is. A job with a directory can do without the answer, and
/// waits only briefly; any other throws a GroupFailure at the deadline, or when it is told to stop.
void discover_rank_0(const std::optional<SupervisorClient>& supervisor, GroupOptions& launch,
                     const Logger& log);

/// Blocks for some seconds at worst. Throws an Error unless the supervisor accepts them.
void put_hints(const SupervisorClient& supervisor, const std::string& json);

/// AdaptDL fails a job for any exit code but 0 and 143, so there a wish to restart becomes a stop.
int exit_code_under(const std::optional<SupervisorClient>& supervisor, int code);

}  // namespace limber
