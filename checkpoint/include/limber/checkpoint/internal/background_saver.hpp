#pragma once

#include <functional>
#include <memory>
#include <thread>

#include "limber/base/internal/time.hpp"
#include "limber/checkpoint/internal/store.hpp"

namespace limber {

/// Saves on a thread of its own, so that a disk which hangs holds the caller for `timeout` at most.
/// However slow the disk, it refers to two snapshots at most: one being written and one waiting.
/// For one calling thread.
class BackgroundSaver {
 public:
  using Emit = std::function<void(const std::string& name, std::string_view bytes)>;
  using Producer = std::function<void(const Emit&)>;

  BackgroundSaver(CheckpointStore store, Seconds timeout, Logger logger);
  BackgroundSaver(const BackgroundSaver&) = delete;
  BackgroundSaver& operator=(const BackgroundSaver&) = delete;
  /// Waits for what was submitted. A write that outlasts the timeout is left behind.
  ~BackgroundSaver();

  /// Whether it still refers to a snapshot. An atomic read.
  [[nodiscard]] bool busy() const;

  /// Replaces the snapshot that is waiting, if there is one. A failure is logged.
  void submit(std::shared_ptr<const Snapshot> snapshot, Seconds delay = {});
  /// Ends that delay, as any wait for the save does too.
  void hurry();
  /// The same, but returns once the checkpoint is durable, and throws on a failure or the timeout.
  /// `more` runs on this thread, and emits further states one after another. They go to the disk
  /// through a few MiB of memory. It runs again if room had to be made on a full disk.
  void save(std::shared_ptr<const Snapshot> snapshot, const Producer& more = {});
  /// Waits for what was submitted. Throws at the timeout.
  void flush();

  /// How long the last checkpoint took to write, for each of its bytes.
  [[nodiscard]] std::optional<double> seconds_per_byte() const;

  /// Logs an error, once, about a write that has outlasted the timeout.
  void report_if_stuck(Clock::time_point now);

 private:
  class Writer;

  const Seconds timeout_;
  const Logger logger_;
  const std::shared_ptr<Writer> writer_;  // shared with a thread that may be left behind
  std::thread thread_;
  bool timed_out_ = false;
};

}  // namespace limber
