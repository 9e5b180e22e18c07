#include "supervisor.hpp"

#include <atomic>
#include <cmath>
#include <csignal>
#include <mutex>
#include <set>

#include "control/job_watch.hpp"
#include "launch.hpp"
#include "limber/checkpoint/internal/disk_space.hpp"
#include "limber/checkpoint/internal/generation_notes.hpp"
#include "limber/checkpoint/internal/lease.hpp"
#include "limber/checkpoint/internal/survey.hpp"
#include "processes.hpp"
#include "resize_channel.hpp"

namespace limber::cli {
namespace {

/// Short, since the job's own lease still protects its checkpoints from a hasty second launcher.
constexpr Seconds kFrozenLauncherTimeout{3};
constexpr Seconds kFirstBackOff{0.1};
constexpr Seconds kMaxBackOff{30};
/// How long a stopped launcher waits for a reader that takes nothing.
constexpr Seconds kLastOutputPatience{2};
constexpr int kInterrupted = 128 + SIGINT;

Seconds back_off(int failures) {
  return std::min(kMaxBackOff, kFirstBackOff * std::exp2(failures));
}

class Supervisor {
 public:
  Supervisor(const RunOptions& options, SignalInbox& signals)
      : options_(options),
        signals_(signals),
        logger_(
            [this, source = console_.err().add_source()](LogLevel, std::string_view message) {
              console_.err().write(source, "limber: ", fmt::format("{}\n", message));
            },
            LogLevel::kInfo),
        replicas_(options.replicas) {}

  int run() {
    int code = exit_code::kFailed;
    int stop_code = exit_code::kStopped;
    try {
      stop_code = exit_code_after_stop_order();
      code = run_job();
    } catch (const Error& error) {
      kill_descendants();
      logger_.error("{}", error.what());
      if (dynamic_cast<const UsageError*>(&error) != nullptr) code = exit_code::kBadUsage;
    }
    release_lease(code);
    flush_output();
    if (interrupts_ > 1) return kInterrupted;
    const bool replaced =
        told_to_stop_ && stop_code != exit_code::kStopped && restart_may_help(code);
    return replaced ? stop_code : code;
  }

 private:
  LeaseHooks lease_hooks() {
    return {.status =
                [this] {
                  const std::lock_guard lock(status_mutex_);
                  return encode_launch_status(status_);
                },
            .on_stop_order = [this] { told_to_stop_ = true; }};
  }

  void release_lease(int code) {
    try {
      const std::uint64_t generation = GenerationNotes::latest(options_.directory).generation();
      const std::lock_guard lock(status_mutex_);
      status_.exit_code = code;
      status_.job_generation = generation;
    } catch (const Error& error) {
      logger_.debug("{}", error.what());  // `limber status` then goes by what rank 0 has said
    }
    lease_.reset();
  }

  int run_job() {
    if (!Lease::held_generation(options_.directory))
      make_room_to_start(options_.directory, logger_);
    const Lease& lease = lease_.emplace(Lease::acquire(
        launcher_folder(options_.directory), kFrozenLauncherTimeout, logger_, {}, lease_hooks()));
    const JobDirectory directory(options_.directory);
    ResizeInbox resizes(options_.directory, lease.generation());
    int code = exit_code::kStopped;
    for (handle_signals(nullptr); !stopping_; handle_signals(nullptr)) {
      directory.require_in_place();  // or the job would begin afresh at the old path
      const auto saved_before = newest_checkpoint_step(options_.directory);
      code = run_launch(resizes);
      if (lease.told_to_stop()) told_to_stop_ = true;  // the ranks may have heard of it first
      handle_signals(nullptr);
      if (stopping_ || !restart_may_help(code)) break;
      if (lease.lost()) {
        logger_.warn("not restarting: another `limber run` has taken the directory over");
        break;
      }
      // Unequal rather than greater, since a job that fell back saves below a damaged checkpoint.
      if (newest_checkpoint_step(options_.directory) != saved_before) stalled_restarts_ = 0;
      if (!resizes.wanted() && !await_restart(code, resizes)) break;
      code = exit_code::kStopped;
    }
    resizes.refuse(code == exit_code::kFinished ? "it finished first"
                                                : fmt::format("it ended with code {}", code));
    return code;
  }

  int run_launch(ResizeInbox& resizes) {
    replicas_ = resizes.wanted().value_or(replicas_);
    Launch launch(options_, replicas_, console_, logger_);
    resizes.grant();
    resizing_ = false;
    replacements_.clear();
    while (launch.running()) {
      handle_signals(&launch);
      if (!stopping_) {
        replace_lost_ranks(launch, resizes);
        serve_resize(launch, resizes);
      }
      launch.advance(signal_descriptors());
    }
    return launch.finish();
  }

  void serve_resize(Launch& launch, ResizeInbox& resizes) {
    const ElasticRoster* const live = launch.live_roster();
    if (resizing_) {
      if (live == nullptr || !launch.settled() || !replacements_.empty()) return;
      resizes.grant();
      resizing_ = false;
    }
    // An elastic job that is still starting takes the request when it has.
    if ((live == nullptr && options_.min_replicas) || !resizes.poll()) return;
    const int wanted = *resizes.wanted();
    if (live != nullptr && (wanted < live->min_replicas || wanted > live->max_replicas)) {
      resizes.refuse(fmt::format("it runs on {} to {} replicas (--min-replicas and --max-replicas)",
                                 live->min_replicas, live->max_replicas));
      return;
    }
    const int strangers = live != nullptr ? launch.strangers() : 0;
    if (wanted <= strangers) {
      resizes.refuse(fmt::format(
          "{} of its replicas were not started by `limber run`, which needs one too", strangers));
      return;
    }
    const int size = live != nullptr ? launch.size() + strangers : replicas_;
    if (live == nullptr && wanted == size) return resizes.grant();
    if (wanted != size) logger_.info("resizing from {} to {} replicas", size, wanted);
    resizing_ = true;
    if (live == nullptr) return launch.stop(SIGTERM);
    replacements_.clear();
    launch.resize((replicas_ = wanted) - strangers);
  }

  void replace_lost_ranks(Launch& launch, ResizeInbox& resizes) {
    for (const Launch::Loss& loss : launch.take_losses()) {
      if (loss.had_joined) failed_joins_ = 0;
      if (restart_may_help(loss.code) && restarts_ < options_.max_restarts &&
          failed_joins_ < options_.max_stalled_restarts) {
        logger_.info("replacing it; restart {} of {}", ++restarts_, options_.max_restarts);
        const Seconds delay = loss.had_joined ? Seconds(0) : back_off(failed_joins_++);
        replacements_.insert(deadline_after(delay));
        continue;
      }
      logger_.warn("the job goes on with one replica fewer");
      if (std::exchange(resizing_, false)) {
        resizes.refuse(fmt::format("a replica ended with code {}", loss.code));
      }
    }
    if (replacements_.empty() || *replacements_.begin() > Clock::now()) return;
    replacements_.erase(replacements_.begin());
    if (launch.live_roster() != nullptr) launch.resize(std::min(launch.size() + 1, replicas_));
  }

  /// Backs off and returns true, unless the job has used up its restarts.
  bool await_restart(int code, ResizeInbox& resizes) {
    if (restarts_ >= options_.max_restarts) {
      if (restarts_ > 0) logger_.error("giving up after {} restarts (--max-restarts)", restarts_);
      return false;
    }
    if (stalled_restarts_ >= options_.max_stalled_restarts) {
      logger_.error("giving up: no progress was saved in {} restarts (--max-stalled-restarts)",
                    stalled_restarts_);
      return false;
    }
    const Seconds delay = back_off(stalled_restarts_++);
    logger_.info("the job ended with code {}; restart {} of {} in {:.1f} s", code, ++restarts_,
                 options_.max_restarts, delay.count());
    const auto deadline = deadline_after(delay);
    while (!stopping_ && !resizes.poll() && Clock::now() < deadline) await_signals(10);
    return true;
  }

  /// Returns whether there was a request to stop.
  bool handle_signals(Launch* launch) {
    bool asked = false;
    std::vector<int> signals = signals_.take();
    if (told_to_stop_ && !stopping_) signals.push_back(SIGTERM);
    for (const int signal : signals) {
      if (signal == SIGTSTP) {
        logger_.info("a job is not suspended; Ctrl-C saves and stops it");
        continue;
      }
      asked = true;
      const bool first = !std::exchange(stopping_, true);
      if (launch == nullptr) continue;
      launch->stop(signal);
      if (signal == SIGINT && ++interrupts_ > 1) launch->kill_after(Seconds(1));
      if (first) {
        logger_.info("stopping once the job has saved{}",
                     signal == SIGINT ? "; a second Ctrl-C ends it at once" : "");
      }
    }
    return asked;
  }

  [[nodiscard]] std::vector<pollfd> signal_descriptors() const {
    std::vector<pollfd> descriptors;
    signals_.watch(descriptors);
    return descriptors;
  }

  bool await_signals(int milliseconds) {
    std::vector<pollfd> descriptors = signal_descriptors();
    ::poll(descriptors.data(), descriptors.size(), milliseconds);
    return handle_signals(nullptr);
  }

  /// Like any program, waits for its reader for as long as nobody asks it to stop.
  void flush(const OutputStream& output) {
    while (!output.empty() && !(stopping_ && output.stalled_for() > kLastOutputPatience)) {
      const bool was_stopping = stopping_;
      if (await_signals(1) && was_stopping && !output.empty()) return;
    }
  }

  void flush_output() {
    console_.err().keep_progress();
    flush(console_.out());
    std::uint64_t lost = console_.err().lost_bytes();
    if (&console_.out() != &console_.err()) lost += console_.out().lost_bytes();
    if (lost > 0) logger_.warn("{} bytes of output were dropped: nothing would take them", lost);
    flush(console_.err());
  }

  const RunOptions& options_;
  SignalInbox& signals_;
  Console console_;
  Logger logger_;
  int replicas_;
  int restarts_ = 0;
  int stalled_restarts_ = 0;  ///< Since the job last saved progress.
  int failed_joins_ = 0;      ///< In a row.
  std::multiset<Clock::time_point> replacements_;
  bool resizing_ = false;
  int interrupts_ = 0;
  bool stopping_ = false;
  std::atomic<bool> told_to_stop_ = false;  ///< By `limber stop`.
  std::mutex status_mutex_;
  LaunchStatus status_{.replicas = replicas_};
  std::optional<Lease> lease_;  ///< Last, since its thread uses those three.
};

}  // namespace

int supervise(const RunOptions& options, SignalInbox& signals) {
  return Supervisor(options, signals).run();
}

}  // namespace limber::cli
