#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "limber/checkpoint/state.hpp"
#include "limber/collective/group.hpp"
#include "limber/metrics/step_profiler.hpp"
#include "limber/metrics/trace_scope.hpp"
#include "limber/runtime/loop.hpp"

namespace limber {

struct JobCore;

struct TrackOptions {
  /// A checkpoint that lacks the state is no error; it then starts as in a fresh job.
  bool optional = false;
  /// The state changes before `step.reduce`, as batch norm's buffers do. It is copied at the start
  /// of each optimizer step, and put back if that step fails or is skipped.
  bool rollback = false;
  /// Ranks do not compare it. A checkpoint holds one rank's value, which all get at a restart.
  bool may_differ = false;
};

/// Keeps a state in the job's checkpoints for as long as it lives. Declare it after the state.
class [[nodiscard]] Tracked {
 public:
  Tracked(Tracked&&) noexcept = default;
  Tracked& operator=(Tracked&&) noexcept = default;

  /// Whether the state came from a checkpoint, the job's own or that of init.from.
  [[nodiscard]] bool restored() const { return restored_; }

 private:
  friend class Job;
  Tracked(std::shared_ptr<void> state, bool restored)
      : state_(std::move(state)), restored_(restored) {}

  std::shared_ptr<void> state_;
  bool restored_;
};

/// Keeps a source in the job's memory snapshots for as long as it lives.
class [[nodiscard]] MemoryWatch {
 public:
  MemoryWatch(MemoryWatch&&) noexcept = default;
  MemoryWatch& operator=(MemoryWatch&&) noexcept = default;

 private:
  friend class Job;
  explicit MemoryWatch(std::shared_ptr<void> source) : source_(std::move(source)) {}

  std::shared_ptr<void> source_;
};

/// One rank's view of the job, for the training thread. Every rank runs the same program: calls
/// marked collective, and the loops, must be reached by all ranks in the same order.
class Job {
 public:
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  /// These hold for the current step; do not keep them in tracked state.
  [[nodiscard]] int rank() const;
  [[nodiscard]] int replicas() const;
  [[nodiscard]] Group& group();

  /// Optimizer steps and samples committed, over all restarts.
  [[nodiscard]] std::int64_t steps() const;
  [[nodiscard]] std::int64_t samples() const;
  /// The current epoch, from 0; outside the loop, the number finished.
  [[nodiscard]] int epoch() const;
  /// The training done, in steps at the reference batch size.
  [[nodiscard]] double progress() const;
  /// How much of the current epochs() or effective_epochs() loop is done, from 0 to 1.
  [[nodiscard]] double fraction_done() const;
  [[nodiscard]] std::uint64_t seed() const;
  [[nodiscard]] bool resumed() const;
  /// Empty if nothing is saved.
  [[nodiscard]] const std::filesystem::path& directory() const;

  /// Collective. Restores `state` from the checkpoint, or from rank 0's value in a fresh job. It
  /// is a StreamState or a type that cereal can serialise, and must stay equal on all ranks.
  template <class State>
  Tracked track(const std::string& name, State& state, TrackOptions options = {}) {
    return track(
        name, [&state](std::ostream& out) { detail::save_state(state, out); },
        [&state](std::istream& in) { detail::load_state(state, in); }, options);
  }
  Tracked track(const std::string& name, std::function<void(std::ostream&)> save,
                std::function<void(std::istream&)> load, TrackOptions options = {});

  /// Yields epoch numbers, from the saved one, until `count` are finished. Then the job is saved.
  detail::LoopRange<const int> epochs(int count);
  /// The same until the progress equals that of `count` epochs at the reference batch size.
  detail::LoopRange<const int> effective_epochs(double count);

  /// Collective. Runs `action` unless it ran before a restart: once an epoch inside the epochs
  /// loop, and once in the job's life outside it. It counts as run only if it has ended on every
  /// rank.
  void once(const std::string& name, const std::function<void()>& action);

  /// Any rank may ask for these three; inside a training step they wait for its end.
  /// Saves in the background: in the epochs loop, the states from which a resume is exact.
  void checkpoint();
  /// Saves and exits with 143, as SIGTERM does. Thread-safe.
  void request_stop();
  /// Ends training for good: the pass ends, the rest of the epoch's body runs, and the job is
  /// saved. Code that runs again after a restart, before the saved point, asks in vain.
  void finish(const std::string& reason);

  /// Prints a line on rank 0's standard output, and flushes it.
  template <class... Args>
  void log(fmt::format_string<Args...> format, Args&&... args) const {
    print_line(format, fmt::make_format_args(args...));
  }

  /// Adds a value to a curve in TensorBoard and the report. Only rank 0's values count, and those
  /// given between two points are averaged. For a mean over the global batch, use step.scalar.
  void scalar(std::string_view name, double value);
  /// A span in traces: `const auto scope = job.scope("augment");`. Thread-safe.
  TraceScope scope(std::string_view name) const;
  /// Names memory that the trainer holds. Each snapshot calls `bytes`, on the training thread.
  MemoryWatch watch_memory(const std::string& name, std::function<std::uint64_t()> bytes);

  /// The profiler that the loaders use. Rank 0's table is the job's, and is checkpointed. Time
  /// steps of your own only outside a loader's loop.
  [[nodiscard]] StepProfiler& profiler();

 private:
  friend JobCore;
  friend JobCore& core_of(Job& job);
  explicit Job(JobCore& core) : core_(&core) {}
  void print_line(fmt::string_view format, fmt::format_args args) const;

  JobCore* core_;
};

}  // namespace limber
