#pragma once

#include <functional>
#include <map>
#include <string>

#include "engine/stop_points.hpp"
#include "state/program_position.hpp"
#include "state/replay.hpp"

namespace limber {

/// What is behind job.once. An action is recorded as done only if it has ended on every rank.
class OnceRunner {
 public:
  OnceRunner(const JobContext& job, ProgramPosition& position, Replay& replay, Marks& marks,
             Checkpointer& checkpointer, const StopPoints& stops)
      : job_(job),
        position_(position),
        replay_(replay),
        marks_(marks),
        checkpointer_(checkpointer),
        stops_(stops) {}

  /// Collective.
  void run(const std::string& name, const std::function<void()>& action);

 private:
  struct Attempt {
    int epoch = 0;
    bool ended = false;
    std::optional<Marks::Hashes> before;
  };

  bool ran_everywhere(const std::string& name, const std::function<void()>& action,
                      Attempt& attempt);

  const JobContext& job_;
  ProgramPosition& position_;
  Replay& replay_;
  Marks& marks_;
  Checkpointer& checkpointer_;
  const StopPoints& stops_;
  std::map<std::string, Attempt> attempts_;  // this rank's, whether or not they were recorded
};

}  // namespace limber
