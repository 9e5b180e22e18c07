#pragma once

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>
#include <thread>

#include "limber/checkpoint/internal/store.hpp"

namespace limber {

/// Saves on a thread of its own, and logs failures. However slow the disk, it holds three
/// snapshots at most: one being written, one waiting and one spare.
class BackgroundSaver {
 public:
  BackgroundSaver(CheckpointStore& store, Logger logger);
  BackgroundSaver(const BackgroundSaver&) = delete;
  BackgroundSaver& operator=(const BackgroundSaver&) = delete;
  /// Waits for what was submitted.
  ~BackgroundSaver();

  /// Whether a snapshot is being written or waiting. An atomic read.
  [[nodiscard]] bool busy() const { return busy_.load(std::memory_order_acquire); }

  /// An earlier snapshot, old contents and all, or an empty one. Overwriting its strings costs no
  /// allocation and no page fault.
  Snapshot recycle();
  /// Gives recycle() a snapshot to return.
  void keep_spare(Snapshot snapshot);

  /// Replaces the snapshot that is waiting, if there is one.
  void submit(Snapshot snapshot);
  /// Waits for what was submitted.
  void drain();

 private:
  void write_submitted();

  CheckpointStore& store_;
  const Logger logger_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Snapshot> waiting_;
  Snapshot spare_;
  bool ending_ = false;
  std::atomic<bool> busy_ = false;
  std::thread writer_;
};

}  // namespace limber
