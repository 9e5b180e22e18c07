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
#include "telemetry/status_feed.hpp"

namespace limber {

/// What lives as long as limber::run, whichever group the rank belongs to.
struct Process {
  SignalScope signals;
  Clock::time_point launched = Clock::now();  ///< When limit.seconds starts counting.
  Settings settings;
  GroupOptions launch;  ///< As the launcher's variables give it.
  std::optional<SupervisorClient> supervisor;
  std::unique_ptr<Gpu> gpu;  ///< Null until the trainer asks for one.
  SharedStatus status;
  std::atomic<bool> stop_requested = false;  ///< By the trainer, the time limit or `limber stop`.
  std::optional<Lease> lease;                ///< After those two, which its thread uses.
  HeldState held;
  std::int64_t last_update = 0;          ///< The last step whose update began in the group before.
  std::optional<Membership> membership;  ///< If the job resizes without a restart.

  /// Whether the trainer has been called before, here or in the process's peers.
  [[nodiscard]] bool regrouped() const { return membership && membership->changed(); }

  LeaseHooks lease_hooks() {
    return {.status = [this] { return status.encode(); },
            .on_stop_order = [this] { stop_requested = true; }};
  }
  /// Its lease's last word.
  void note_exit_code(int code) {
    status.update([code](LaunchStatus& shown) { shown.exit_code = code; });
  }

  double longest_step_seconds = 0;
  // What the trainer has asked for, and the group has yet to vote on.
  std::string finish_requested;
  std::optional<std::int64_t> checkpoint_requested;  ///< At this step.
};

}  // namespace limber
