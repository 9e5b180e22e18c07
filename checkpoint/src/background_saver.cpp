#include "limber/checkpoint/internal/background_saver.hpp"

namespace limber {

BackgroundSaver::BackgroundSaver(CheckpointStore& store, Logger logger)
    : store_(store), logger_(std::move(logger)), writer_([this] { write_submitted(); }) {}

BackgroundSaver::~BackgroundSaver() {
  {
    const std::lock_guard lock(mutex_);
    ending_ = true;
  }
  changed_.notify_all();
  writer_.join();
}

Snapshot BackgroundSaver::recycle() {
  const std::lock_guard lock(mutex_);
  return std::exchange(spare_, {});
}

void BackgroundSaver::keep_spare(Snapshot snapshot) {
  // Swapped, so that the old spare is freed after the lock is released.
  const std::lock_guard lock(mutex_);
  std::swap(spare_, snapshot);
}

void BackgroundSaver::submit(Snapshot snapshot) {
  std::optional<Snapshot> replaced;
  {
    const std::lock_guard lock(mutex_);
    replaced = std::exchange(waiting_, std::move(snapshot));
    busy_ = true;
  }
  changed_.notify_all();
  if (replaced) keep_spare(std::move(*replaced));
}

void BackgroundSaver::drain() {
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [this] { return !busy_; });
}

void BackgroundSaver::write_submitted() {
  std::unique_lock lock(mutex_);
  while (true) {
    changed_.wait(lock, [this] { return waiting_ || ending_; });
    if (!waiting_) return;
    Snapshot snapshot = *std::exchange(waiting_, std::nullopt);
    lock.unlock();
    try {
      logger_.debug("saved {}", store_.save(snapshot).string());
    } catch (const std::exception& error) {
      logger_.error("a background save failed: {}", error.what());
    }
    keep_spare(std::move(snapshot));
    lock.lock();
    busy_ = waiting_.has_value();
    changed_.notify_all();
  }
}

}  // namespace limber
