#pragma once

#include <poll.h>

#include <array>
#include <list>
#include <optional>
#include <utility>

#include "limber/base/internal/logger.hpp"
#include "line_relay.hpp"
#include "output_stream.hpp"
#include "roster_watch.hpp"
#include "run_options.hpp"
#include "spawn.hpp"

namespace limber::cli {

/// One start of all ranks, until the last has ended. While the job is *live*, which means that it
/// resizes without a restart, ranks may end and be added without the others being touched.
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

  /// Null unless the job is live.
  [[nodiscard]] const ElasticRoster* live_roster() const;
  /// How many ranks it runs that it has not told to leave.
  [[nodiscard]] int size() const;
  /// How many ranks of a live job others have started.
  [[nodiscard]] int strangers() const;
  /// Whether all that it runs are in the job, and stay.
  [[nodiscard]] bool settled() const;
  /// Starts joiners, or tells the last ranks to leave.
  void resize(int replicas);

  struct Loss {
    int code = 0;
    bool had_joined = false;
  };
  /// The ranks that a live job has gone on without, since the last call.
  std::vector<Loss> take_losses() { return std::exchange(losses_, {}); }

  /// Kills what the ranks left behind, relays their last output, and returns the job's exit code.
  int finish();

 private:
  struct Stream {
    Descriptor pipe;
    LineRelay relay;
  };
  struct Rank {
    int index = 0;             ///< Its LIMBER_RANK.
    std::optional<int> place;  ///< Its rank in the job, once it has had one.
    pid_t pid = 0;
    std::array<Stream, 2> streams;
    bool running = true;
    bool retiring = false;
    bool dropped = false;        ///< The job has gone on without it.
    bool accounted_for = false;  ///< Its end has become a loss, or one of the job's codes.
    std::optional<int> code;     ///< Known while still running if only its wrapper has ended.
    std::optional<Clock::time_point> kill_at;
    std::optional<Clock::time_point> killed_at;  ///< By the launcher.
    Seconds frozen_for{0};

    [[nodiscard]] std::string name() const;
  };

  pid_t start(int index, int replicas, bool joiner);
  void mark(Rank& rank) const;
  void follow_roster();
  [[nodiscard]] bool held_back(const Stream& stream) const;
  static bool relay_some(Stream& stream);
  void reap();
  void record_exit(Rank& rank, bool leader, int status);
  void end_rank(Rank& rank);
  void account_for(Rank& rank);
  void check_frozen();
  void kill(Rank& rank, std::string_view reason);

  const RunOptions& options_;
  Console& console_;
  Logger logger_;
  const std::string id_;
  RosterWatch roster_;
  std::list<Rank> ranks_;
  std::vector<int> codes_;  ///< In the order in which the ranks ended.
  std::vector<Loss> losses_;
  bool failing_ = false;  ///< The job is ending with a code other than 0.
  bool stopping_ = false;
  bool stopped_whole_ = false;
  Clock::time_point last_freeze_check_ = Clock::now();
};

/// Whether a launch that ended with this code may succeed if started again.
bool restart_may_help(int code);

}  // namespace limber::cli
