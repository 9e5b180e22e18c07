#include "launch.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <climits>
#include <csignal>
#include <cstring>
#include <random>

#include "limber/base/error.hpp"
#include "limber/base/internal/cgroup.hpp"
#include "processes.hpp"

namespace limber::cli {
namespace {

constexpr int kSignalBase = 128;  // A shell reports death by signal N as this plus N.
constexpr int kTickMilliseconds = 50;
/// The longest that a reader may hold the ranks back at a stretch.
constexpr Seconds kReaderPatience{5};

bool is_stop_signal(int signal) {
  return signal == SIGTERM || signal == SIGUSR1 || signal == SIGINT;
}

bool group_exists(pid_t group) {
  return ::kill(-group, 0) == 0;
}

/// The job's code is its ranks' most telling: a failure explains the survivors' 75, not the
/// other way round.
int precedence(int code) {
  if (code == exit_code::kFinished) return 0;
  if (code == exit_code::kStopped) return 1;
  if (code == exit_code::kRestart) return 3;
  if (restart_may_help(code)) return 2;
  return code == exit_code::kBadUsage ? 5 : 4;
}

std::string new_launch_id() {
  std::random_device random;
  return fmt::format("{:08x}{:08x}{:08x}", random(), random(), random());
}

SpawnOptions shared_spawn_options(const RunOptions& options, int replicas, bool terminal) {
  SpawnOptions spawn{.command = options.command};
  spawn.environment = {
      {"LIMBER_DIR", options.directory},
      {"LIMBER_STOP_CODE", std::to_string(exit_code::kStopped)},  // the user's is for the launcher
      {"LIMBER_TERMINAL", terminal ? std::optional<std::string>("1") : std::nullopt}};
  if (options.min_replicas) {
    spawn.environment["LIMBER_ELASTIC_MIN_REPLICAS"] = std::to_string(*options.min_replicas);
    spawn.environment["LIMBER_ELASTIC_MAX_REPLICAS"] =
        std::to_string(options.max_replicas.value_or(options.replicas));
  }
  // OpenMP, MKL, OpenBLAS, Eigen and LibTorch all follow this variable.
  if (std::getenv("OMP_NUM_THREADS") == nullptr) {
    spawn.environment["OMP_NUM_THREADS"] = std::to_string(std::max(1, usable_cores() / replicas));
  }
  return spawn;
}

}  // namespace

bool restart_may_help(int code) {
  return code == exit_code::kRestart || (code > kSignalBase && code <= kSignalBase + SIGRTMAX);
}

std::string Launch::Rank::name() const {
  return place ? fmt::format("{}rank {}", dropped ? "former " : "", *place) : "joiner";
}

Launch::Launch(const RunOptions& options, int replicas, Console& console, Logger logger)
    : options_(options),
      console_(console),
      logger_(std::move(logger)),
      id_(new_launch_id()),
      roster_(options.directory, id_) {
  std::vector<pid_t> pids;
  pids.reserve(replicas);
  for (int index = 0; index < replicas; ++index) pids.push_back(start(index, replicas, false));
  logger_.info("started {} replica{} (pid {})", replicas, replicas == 1 ? "" : "s",
               fmt::join(pids, " "));
}

pid_t Launch::start(int index, int replicas, bool joiner) {
  SpawnOptions options = shared_spawn_options(options_, replicas, console_.terminal());
  options.environment["LIMBER_LAUNCH_ID"] = id_;
  options.environment["LIMBER_RANK"] = std::to_string(index);
  options.environment["LIMBER_REPLICAS"] = std::to_string(replicas);
  options.inherit_input = index == 0;
  Child child = spawn(options);
  mark(ranks_.emplace_back(Rank{.index = index,
                                .place = joiner ? std::nullopt : std::optional(index),
                                .pid = child.pid,
                                .streams = {Stream{std::move(child.out), {console_.out(), {}}},
                                            Stream{std::move(child.err), {console_.err(), {}}}}}));
  return child.pid;
}

void Launch::mark(Rank& rank) const {
  const bool first = rank.place == 0 && !rank.dropped;
  const std::string mark = fmt::format("[{}] ", rank.name());
  rank.streams[0].relay.set_options({.mark = first ? "" : mark});
  rank.streams[1].relay.set_options({.mark = mark, .progress = first && console_.terminal()});
}

const ElasticRoster* Launch::live_roster() const {
  if (stopping_ || roster_.ending() || roster_.roster() == nullptr) return nullptr;
  const auto trains = [this](const Rank& rank) {
    return rank.running && roster_.place_of(rank.index);
  };
  return std::ranges::any_of(ranks_, trains) || (running() && roster_.led()) ? roster_.roster()
                                                                             : nullptr;
}

int Launch::size() const {
  return static_cast<int>(std::ranges::count_if(
      ranks_, [](const Rank& rank) { return rank.running && !rank.retiring; }));
}

int Launch::strangers() const {
  const std::vector<Member>& members = roster_.roster()->members;
  return static_cast<int>(std::ssize(members) -
                          std::ranges::count(members, id_, &Member::launch_id));
}

bool Launch::settled() const {
  return std::ranges::all_of(ranks_, [this](const Rank& rank) {
    return rank.accounted_for || (rank.running && !rank.retiring && roster_.place_of(rank.index));
  });
}

void Launch::resize(int replicas) {
  // Never as rank 0, which would begin a job of its own if this one ended meanwhile.
  for (int index = 1; size() < replicas; ++index) {
    const auto has_it = [&](const Rank& rank) {
      return !rank.accounted_for && rank.index == index;
    };
    if (std::ranges::any_of(ranks_, has_it)) continue;
    logger_.info("started a joiner (pid {})", start(index, replicas, true));
  }
  while (size() > replicas) {
    Rank& last = *std::ranges::max_element(ranks_, {}, [this](const Rank& rank) {
      return rank.running && !rank.retiring ? roster_.place_of(rank.index).value_or(INT_MAX) : -1;
    });
    last.retiring = true;
    last.kill_at = deadline_after(Seconds(options_.stop_timeout));
    ::kill(-last.pid, SIGTERM);
  }
}

void Launch::follow_roster() {
  roster_.refresh(/*urgent=*/options_.min_replicas.has_value());
  for (Rank& rank : ranks_) {
    const std::optional<int> place = rank.running ? roster_.place_of(rank.index) : std::nullopt;
    if (!place || (place == rank.place && !rank.dropped)) continue;
    rank.place = place;
    rank.dropped = false;
    mark(rank);
  }
}

// To the group, as a terminal does, so that it reaches a trainer inside a wrapper script.
void Launch::stop(int signal) {
  stopping_ = true;
  for (const Rank& rank : ranks_) {
    if (rank.running) ::kill(-rank.pid, signal);
  }
  kill_after(Seconds(options_.stop_timeout));
}

void Launch::kill_after(Seconds delay) {
  for (Rank& rank : ranks_) {
    rank.kill_at = std::min(rank.kill_at.value_or(Clock::time_point::max()), deadline_after(delay));
  }
}

bool Launch::running() const {
  return std::ranges::any_of(ranks_, &Rank::running);
}

// A slow reader slows the ranks and loses nothing, but never stands between them and a save.
bool Launch::held_back(const Stream& stream) const {
  const std::optional<Seconds> full_for = stream.relay.output().full_for();
  return !stopping_ && full_for && *full_for < kReaderPatience;
}

bool Launch::relay_some(Stream& stream) {
  if (!stream.pipe) return false;
  std::array<char, 65536> buffer;
  const ssize_t count = ::read(stream.pipe.get(), buffer.data(), buffer.size());
  if (count > 0) stream.relay.feed({buffer.data(), static_cast<std::size_t>(count)});
  if (count == 0) {
    stream.relay.finish();
    stream.pipe = {};
  }
  return count > 0;
}

void Launch::advance(std::vector<pollfd> descriptors) {
  const std::size_t first = descriptors.size();
  int timeout = kTickMilliseconds;
  std::vector<Stream*> streams;
  for (Rank& rank : ranks_) {
    for (Stream& stream : rank.streams) {
      const bool waiting = held_back(stream);
      if (waiting) timeout = 1;
      descriptors.push_back({.fd = waiting ? -1 : stream.pipe.get(), .events = POLLIN});
      streams.push_back(&stream);
    }
  }
  ::poll(descriptors.data(), descriptors.size(), timeout);
  follow_roster();  // first, since a new rank 0 may have written already
  for (std::size_t index = 0; index < streams.size(); ++index) {
    if (descriptors[first + index].revents != 0 && !held_back(*streams[index])) {
      relay_some(*streams[index]);
    }
  }

  // Only now, since what it has written so far was its rank's.
  for (Rank& rank : ranks_) {
    const bool out = roster_.roster() != nullptr && !roster_.place_of(rank.index);
    if (out && rank.running && !std::exchange(rank.dropped, true)) mark(rank);
  }

  reap();
  if (running()) check_frozen();
  for (Rank& rank : ranks_) {
    if (rank.kill_at && Clock::now() > *rank.kill_at) kill(rank, "has not ended in time");
    if (!rank.running && !rank.accounted_for) account_for(rank);
  }
  ranks_.remove_if([](const Rank& rank) {
    return rank.accounted_for && !rank.streams[0].pipe && !rank.streams[1].pipe;
  });
}

void Launch::reap() {
  // Only an unreaped process still tells its group.
  for (siginfo_t info{};
       ::waitid(P_ALL, 0, &info, WEXITED | WNOHANG | WNOWAIT) == 0 && info.si_pid != 0; info = {}) {
    const pid_t group = ::getpgid(info.si_pid);
    int status = 0;
    ::waitpid(info.si_pid, &status, 0);
    for (Rank& rank : ranks_) {
      const bool leader = rank.pid == info.si_pid;
      if (rank.running && (leader || (rank.code && rank.pid == group))) {
        record_exit(rank, leader, status);
      }
    }
  }
  for (Rank& rank : ranks_) {
    const bool unkillable = rank.killed_at && Clock::now() - *rank.killed_at > kDeathPatience;
    if (rank.running && (unkillable || (rank.code && !group_exists(rank.pid)))) end_rank(rank);
  }
}

void Launch::record_exit(Rank& rank, bool leader, int status) {
  const int signal = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
  const int code = signal != 0 ? kSignalBase + signal : WEXITSTATUS(status);
  if (!leader) {
    if (!is_stop_signal(signal) && precedence(code) > precedence(*rank.code)) rank.code = code;
  } else if (is_stop_signal(signal)) {
    // It had no handler yet and lost nothing, or it is a wrapper whose trainer must still save.
    rank.code = exit_code::kStopped;
    ::kill(-rank.pid, SIGTERM);
    if (!rank.kill_at) rank.kill_at = deadline_after(Seconds(options_.stop_timeout));
  } else {
    rank.code = code;
    ::kill(-rank.pid, SIGKILL);
    end_rank(rank);
  }
}

void Launch::end_rank(Rank& rank) {
  rank.running = false;
  roster_.refresh(/*urgent=*/true);
  const int code = *(rank.code = rank.killed_at ? exit_code::kRestart : *rank.code);
  if (code == exit_code::kFinished || code == exit_code::kStopped || rank.killed_at) return;

  // Its last words explain the code, so they come first.
  relay_some(rank.streams[1]);
  if (code != exit_code::kRestart && restart_may_help(code)) {
    logger_.warn("{} died of signal {} ({})", rank.name(), code - kSignalBase,
                 ::strsignal(code - kSignalBase));
  } else {
    logger_.warn("{} exited with code {}", rank.name(), code);
  }
}

void Launch::account_for(Rank& rank) {
  const int code = *rank.code;
  const bool member = roster_.place_of(rank.index).has_value();
  if (live_roster() != nullptr) {
    if (member) return;  // The others have yet to say whether they go on.
    if (!rank.retiring) losses_.push_back({code, rank.place.has_value()});
    rank.accounted_for = true;
    return;
  }
  rank.accounted_for = true;
  // A member says so only once the job is saved, whatever has become of others.
  stopped_whole_ =
      stopped_whole_ || (member && code == exit_code::kStopped && roster_.ending() == code);
  if (roster_.ending() == exit_code::kFinished) {
    for (Rank& other : ranks_) {
      if (other.running && !roster_.place_of(other.index)) kill(other, "is no longer needed");
    }
    // A program may still fail in what it does after limber::run.
    codes_.push_back(member && !restart_may_help(code) ? code : exit_code::kFinished);
    return;
  }
  codes_.push_back(code);
  if (code == exit_code::kFinished) return;
  // Ranks that still wait for this one to join would otherwise wait out their deadline.
  if (!std::exchange(failing_, true)) stop(SIGTERM);
  if (code != exit_code::kStopped) kill_after(Seconds(options_.grace));
}

void Launch::check_frozen() {
  const Seconds interval =
      std::min(Seconds(failing_ ? 0.05 : 1), Seconds(options_.freeze_timeout / 4));
  const Seconds elapsed = Clock::now() - last_freeze_check_;
  if (elapsed < interval) return;
  last_freeze_check_ = Clock::now();
  const std::set<pid_t> frozen = frozen_groups();
  for (Rank& rank : ranks_) {
    if (!frozen.contains(rank.pid)) {
      rank.frozen_for = Seconds(0);
    } else if (failing_ || rank.frozen_for >= Seconds(options_.freeze_timeout)) {
      kill(rank, "is frozen");
    } else {
      // Time for which the launcher was suspended along with the ranks does not count.
      rank.frozen_for += std::min(elapsed, 2 * interval);
    }
  }
}

void Launch::kill(Rank& rank, std::string_view reason) {
  if (!rank.running || rank.killed_at) return;
  rank.killed_at = Clock::now();
  logger_.warn("{} {}; killing it", rank.name(), reason);
  ::kill(-rank.pid, SIGKILL);
  if (!rank.code) ::kill(rank.pid, SIGKILL);  // It may have left its group.
}

int Launch::finish() {
  if (!kill_descendants()) logger_.warn("some processes that the ranks started will not die");
  for (Rank& rank : ranks_) {
    for (Stream& stream : rank.streams) {
      while (relay_some(stream)) {
      }
      stream.relay.finish();
    }
  }
  const int code = std::ranges::max(codes_, {}, precedence);
  return stopped_whole_ && restart_may_help(code) ? exit_code::kStopped : code;
}

}  // namespace limber::cli
