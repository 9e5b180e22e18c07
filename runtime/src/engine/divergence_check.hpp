#pragma once

#include <map>
#include <set>
#include <string>

#include "common/job_context.hpp"
#include "common/time_share.hpp"
#include "state/state_registry.hpp"

namespace limber {

/// Finds tracked states that differ between ranks, of which a checkpoint would keep one rank's.
class DivergenceCheck {
 public:
  DivergenceCheck(const JobContext& job, const StateRegistry& states);

  /// On rank 0: whether to announce a comparison, as it does early in a launch and after a save.
  bool take_due(std::int64_t last_saved_step);

  /// Collective. Warns of each such state once. If that is to be an error, returns its message.
  [[nodiscard]] std::string compare();

 private:
  using Hashes = std::map<std::string, std::uint64_t>;

  std::string describe_difference(int rank, const Hashes& own);

  const JobContext& job_;
  const StateRegistry& states_;
  const bool enabled_;
  const std::int64_t first_step_ = job_.record.step;
  std::int64_t due_after_steps_ = 2;
  std::int64_t compared_at_ = first_step_;
  std::size_t bytes_ = 0;  // at the last look, or 0
  TimeShare time_{0.002};
  std::set<std::string> named_;
};

}  // namespace limber
