#pragma once

#include <memory>
#include <vector>

#include "limber/collective/internal/control_plane.hpp"
#include "limber/metrics/internal/straggler.hpp"

namespace limber {

/// Gathers each rank's working time in rounds of steps. A round's result is read when the next one
/// ends, so nobody waits for it, and it sets the same length of round on every rank.
class StragglerWatch {
 public:
  explicit StragglerWatch(ControlPlane& plane) : plane_(plane) {}

  [[nodiscard]] bool due(std::int64_t steps_done) const { return steps_done >= next_step_; }

  /// Collective, when due. `working` is this rank's time in steps so far, less the reductions.
  /// Returns, on rank 0, the ranks to name.
  std::vector<Straggler> end_round(std::int64_t steps_done, Clock::duration working,
                                   Clock::time_point now);

 private:
  std::vector<Straggler> read_last_round();

  ControlPlane& plane_;
  StragglerDetector detector_;
  std::shared_ptr<const detail::Operation> pending_;
  std::int64_t next_step_ = 0;
  std::int64_t round_steps_ = 0;  // 0 before the first round
  Clock::duration working_before_{};
  Clock::time_point round_began_;
};

}  // namespace limber
