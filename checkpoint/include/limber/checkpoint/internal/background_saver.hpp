#pragma once

#include <memory>
#include <thread>

#include "limber/base/internal/time.hpp"
#include "limber/checkpoint/internal/store.hpp"

namespace limber {

/// Saves on a thread of its own, so that a disk which hangs holds the caller for `timeout` at most.
/// However slow the disk, it holds three snapshots at most: one being written, one waiting and one
/// spare. For one calling thread.
class BackgroundSaver {
 public:
  BackgroundSaver(CheckpointStore store, Seconds timeout, Logger logger);
  BackgroundSaver(const BackgroundSaver&) = delete;
  BackgroundSaver& operator=(const BackgroundSaver&) = delete;
  /// Waits for what was submitted. A write that outlasts the timeout is left behind.
  ~BackgroundSaver();

  /// Whether a snapshot is being written or waiting. An atomic read.
  [[nodiscard]] bool busy() const;

  /// An earlier snapshot, old contents and all, or an empty one. Overwriting its strings costs no
  /// allocation and no page fault.
  Snapshot recycle();
  /// Gives recycle() a snapshot to return.
  void keep_spare(Snapshot snapshot);

  /// Replaces the snapshot that is waiting, if there is one. A failure is logged.
  void submit(Snapshot snapshot);
  /// The same, but returns once the checkpoint is durable, and throws on a failure or the timeout.
  void save(Snapshot snapshot);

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
