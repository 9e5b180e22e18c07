#include "launch.hpp"

#include <fmt/format.h>
#include <sys/wait.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <cstring>
#include <random>

#include "limber/base/error.hpp"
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

SpawnOptions shared_spawn_options(const RunOptions& options, int replicas, bool terminal) {
  std::random_device random;
  SpawnOptions spawn{.command = options.command};
  spawn.environment = {
      {"LIMBER_DIR", options.directory},
      {"LIMBER_REPLICAS", std::to_string(replicas)},
      {"LIMBER_LAUNCH_ID", fmt::format("{:08x}{:08x}{:08x}", random(), random(), random())},
      {"LIMBER_TERMINAL", terminal ? std::optional<std::string>("1") : std::nullopt}};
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

Launch::Launch(const RunOptions& options, int replicas, Console& console, Logger logger)
    : options_(options), logger_(std::move(logger)) {
  SpawnOptions spawn_options = shared_spawn_options(options, replicas, console.terminal());
  std::vector<pid_t> pids;
  for (int index = 0; index < replicas; ++index) {
    const bool first = index == 0;
    spawn_options.environment["LIMBER_RANK"] = std::to_string(index);
    spawn_options.inherit_input = first;
    Child child = spawn(spawn_options);
    ranks_.push_back({.index = index, .pid = child.pid});
    pids.push_back(child.pid);
    const std::string mark = fmt::format("[rank {}] ", index);
    streams_.push_back({std::move(child.out), {console.out(), {.mark = first ? "" : mark}}});
    streams_.push_back({std::move(child.err),
                        {console.err(), {.mark = mark, .progress = first && console.terminal()}}});
  }
  logger_.info("started {} replica{} (pid {})", replicas, replicas == 1 ? "" : "s",
               fmt::join(pids, " "));
}

void Launch::stop(int signal) {
  signal_all(signal);
  kill_after(Seconds(options_.stop_timeout));
}

void Launch::kill_after(Seconds delay) {
  kill_deadline_ =
      std::min(kill_deadline_.value_or(Clock::time_point::max()), deadline_after(delay));
}

// To the group, as a terminal does, so that it reaches a trainer inside a wrapper script.
void Launch::signal_all(int signal) const {
  for (const Rank& rank : ranks_) {
    if (rank.running) ::kill(-rank.pid, signal);
  }
}

bool Launch::running() const {
  return std::ranges::any_of(ranks_, &Rank::running);
}

// A slow reader slows the ranks and loses nothing, but never stands between them and a save.
bool Launch::held_back(const Stream& stream) const {
  const std::optional<Seconds> full_for = stream.relay.output().full_for();
  return !kill_deadline_ && full_for && *full_for < kReaderPatience;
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
  for (const Stream& stream : streams_) {
    const bool waiting = held_back(stream);
    if (waiting) timeout = 1;
    descriptors.push_back({.fd = waiting ? -1 : stream.pipe.get(), .events = POLLIN});
  }
  ::poll(descriptors.data(), descriptors.size(), timeout);
  for (std::size_t index = 0; index < streams_.size(); ++index) {
    if (descriptors[first + index].revents != 0 && !held_back(streams_[index])) {
      relay_some(streams_[index]);
    }
  }

  reap();
  if (running()) check_frozen();
  if (kill_deadline_ && Clock::now() > *kill_deadline_) {
    for (Rank& rank : ranks_) kill(rank, "has not ended in time");
  }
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
    kill_after(Seconds(options_.stop_timeout));
  } else {
    rank.code = code;
    ::kill(-rank.pid, SIGKILL);
    end_rank(rank);
  }
}

void Launch::end_rank(Rank& rank) {
  rank.running = false;
  const int code = rank.killed_at ? exit_code::kRestart : *rank.code;
  codes_.push_back(code);
  if (code == exit_code::kFinished) return;
  // Ranks that still wait for this one to join would otherwise wait out their deadline.
  if (!std::exchange(failing_, true)) stop(SIGTERM);
  if (code == exit_code::kStopped) return;
  kill_after(Seconds(options_.grace));
  if (rank.killed_at) return;

  // Its last words explain the code, so they come first.
  relay_some(streams_[2 * rank.index + 1]);
  if (code != exit_code::kRestart && restart_may_help(code)) {
    logger_.warn("rank {} died of signal {} ({})", rank.index, code - kSignalBase,
                 ::strsignal(code - kSignalBase));
  } else {
    logger_.warn("rank {} exited with code {}", rank.index, code);
  }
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
  logger_.warn("rank {} {}; killing it", rank.index, reason);
  ::kill(-rank.pid, SIGKILL);
  if (!rank.code) ::kill(rank.pid, SIGKILL);  // It may have left its group.
}

int Launch::finish() {
  if (!kill_descendants()) logger_.warn("some processes that the ranks started will not die");
  for (Stream& stream : streams_) {
    while (relay_some(stream)) {
    }
    stream.relay.finish();
  }
  return std::ranges::max(codes_, {}, precedence);
}

}  // namespace limber::cli
