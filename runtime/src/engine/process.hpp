#pragma once

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "adaptdl/supervisor_client.hpp"
#include "common/signals.hpp"
#include "elastic/membership.hpp"
#include "limber/base/internal/time.hpp"
#include "limber/collective/internal/gpu.hpp"
#include "limber/runtime/settings.hpp"

namespace limber {

/// What lives as long as limber::run, whichever group the rank belongs to.
struct Process {
  SignalScope signals;
  Clock::time_point launched = Clock::now();  ///< When limit.seconds starts counting.
  Settings settings;
  GroupOptions launch;  ///< As the launcher's variables give it.
  std::optional<SupervisorClient> supervisor;
  std::unique_ptr<Gpu> gpu;  ///< Null until the trainer asks for one.
  std::optional<Lease> lease;
  HeldState held;
  std::int64_t last_update = 0;          ///< The last step whose update began in the group before.
  std::optional<Membership> membership;  ///< If the job resizes without a restart.

  /// Whether the trainer has been called before, here or in the process's peers.
  [[nodiscard]] bool regrouped() const { return membership && membership->changed(); }

  double longest_step_seconds = 0;
  // What the trainer has asked for, and the group has yet to vote on.
  std::atomic<bool> stop_requested = false;
  std::string finish_requested;
  std::optional<std::int64_t> checkpoint_requested;  ///< At this step.
};

}  // namespace limber
