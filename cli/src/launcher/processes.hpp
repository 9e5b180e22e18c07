#pragma once

#include <sys/types.h>

#include <set>

#include "limber/base/internal/descriptor.hpp"
#include "limber/base/internal/time.hpp"

namespace limber::cli {

/// How long SIGKILL is given to work. A process stuck in a driver may outlast it.
inline constexpr Seconds kDeathPatience{30};

struct Pipe {
  Descriptor reader;
  Descriptor writer;
};

/// Both ends close on exec.
Pipe make_pipe();
void make_non_blocking(const Descriptor& descriptor);

/// Makes orphaned descendants children of this process, so that none escapes kill_descendants().
void adopt_orphans();

std::set<pid_t> list_children();

/// Kills and reaps every child but the spared, then the orphans that this leaves, and so on.
/// False if some outlast kDeathPatience.
bool kill_descendants(const std::set<pid_t>& spared = {});

/// The process groups with a member that a signal has stopped. A debugger's stop does not count.
std::set<pid_t> frozen_groups();

}  // namespace limber::cli
