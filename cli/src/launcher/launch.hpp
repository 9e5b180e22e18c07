#pragma once

#include <poll.h>

#include <optional>

#include "limber/base/internal/logger.hpp"
#include "line_relay.hpp"
#include "output_stream.hpp"
#include "run_options.hpp"
#include "spawn.hpp"

namespace limber::cli {

/// One start of all ranks, until the last has ended.
class Launch {
 public:
  Launch(const RunOptions& options, int replicas, Console& console, Logger logger);
  Launch(const Launch&) = delete;
  Launch& operator=(const Launch&) = delete;

  /// Sends a stop signal to every rank, and gives them the stop timeout.
  void stop(int signal);
  void kill_after(Seconds delay);

  /// Waits briefly for output or for one of `descriptors`, then relays, reaps and enforces the
  /// deadlines.
  void advance(std::vector<pollfd> descriptors);
  [[nodiscard]] bool running() const;

  /// Kills what the ranks left behind, relays their last output, and returns the job's exit code.
  int finish();

 private:
  struct Rank {
    int index = 0;
    pid_t pid = 0;
    bool running = true;
    std::optional<int> code;  ///< Known while still running if only its wrapper has ended.
    std::optional<Clock::time_point> killed_at;  ///< By the launcher.
    Seconds frozen_for{0};
  };
  struct Stream {
    Descriptor pipe;
    LineRelay relay;
  };

  [[nodiscard]] bool held_back(const Stream& stream) const;
  static bool relay_some(Stream& stream);
  void reap();
  void record_exit(Rank& rank, bool leader, int status);
  void end_rank(Rank& rank);
  void check_frozen();
  void kill(Rank& rank, std::string_view reason);
  void signal_all(int signal) const;

  const RunOptions& options_;
  Logger logger_;
  std::vector<Rank> ranks_;
  std::vector<Stream> streams_;
  std::vector<int> codes_;  ///< In the order in which the ranks ended.
  bool failing_ = false;    ///< A rank has ended with a code other than 0.
  std::optional<Clock::time_point> kill_deadline_;
  Clock::time_point last_freeze_check_ = Clock::now();
};

/// Whether a launch that ended with this code may succeed if started again.
bool restart_may_help(int code);

}  // namespace limber::cli
