#include "limber/checkpoint/internal/background_saver.hpp"

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>

namespace limber {
namespace {

constexpr Seconds kWaitSlice{0.05};

struct Request {
  Snapshot snapshot;
  bool awaited = false;  ///< Its failure is thrown to the caller instead of being logged.
};

std::string describe_timeout(std::int64_t step, Seconds timeout) {
  return fmt::format("the disk has not taken the checkpoint of step {} within {} s (timeout.save)",
                     step, timeout.count());
}

}  // namespace

class BackgroundSaver::Writer {
 public:
  Writer(CheckpointStore store, Logger logger)
      : store_(std::move(store)), logger_(std::move(logger)) {}

  void write_until_closed() {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return waiting_ || closed_; });
      if (closed_) return;
      Request request = *std::exchange(waiting_, std::nullopt);
      step_ = request.snapshot.step;
      unreported_since_ = Clock::now();
      lock.unlock();
      std::exception_ptr failure = write(request);
      exchange_spare(std::move(request.snapshot));
      lock.lock();
      failure_ = std::move(failure);
      unreported_since_.reset();
      busy_ = waiting_.has_value();
      changed_.notify_all();
    }
  }

  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_all();
  }

  [[nodiscard]] bool busy() const { return busy_; }

  /// The caller frees the old one, after the lock is released.
  Snapshot exchange_spare(Snapshot snapshot) {
    const std::lock_guard lock(mutex_);
    return std::exchange(spare_, std::move(snapshot));
  }

  void enqueue(Request request) {
    std::unique_lock lock(mutex_);
    std::optional<Request> replaced = std::exchange(waiting_, std::move(request));
    busy_ = true;
    lock.unlock();
    changed_.notify_all();
    if (replaced) exchange_spare(std::move(replaced->snapshot));
  }

  /// The step that is still being written after `timeout`, if any. Slices are counted instead of
  /// the clock being read, so that time for which the process is suspended does not count.
  std::optional<std::int64_t> await_idle(Seconds timeout) {
    std::unique_lock lock(mutex_);
    for (Seconds waited{0}; busy_ && waited < timeout; waited += kWaitSlice) {
      changed_.wait_for(lock, kWaitSlice, [this] { return !busy_; });
    }
    return busy_ ? std::optional(step_) : std::nullopt;
  }

  std::exception_ptr take_failure() {
    const std::lock_guard lock(mutex_);
    return std::exchange(failure_, nullptr);
  }

  /// The step whose write has outlasted `timeout`, the first time that this is asked about it.
  std::optional<std::int64_t> take_overdue(Clock::time_point now, Seconds timeout) {
    const std::lock_guard lock(mutex_);
    if (!unreported_since_ || now - *unreported_since_ < timeout) return std::nullopt;
    unreported_since_.reset();
    return step_;
  }

 private:
  std::exception_ptr write(const Request& request) {
    try {
      logger_.debug("saved {}", store_.save(request.snapshot).string());
    } catch (const std::exception& error) {
      if (request.awaited) return std::current_exception();
      logger_.error("a background save failed: {}", error.what());
    }
    return nullptr;
  }

  CheckpointStore store_;
  const Logger logger_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Request> waiting_;
  Snapshot spare_;
  std::int64_t step_ = 0;  // of the latest write
  std::optional<Clock::time_point> unreported_since_;
  std::exception_ptr failure_;
  bool closed_ = false;
  std::atomic<bool> busy_ = false;
};

BackgroundSaver::BackgroundSaver(CheckpointStore store, Seconds timeout, Logger logger)
    : timeout_(timeout),
      logger_(std::move(logger)),
      writer_(std::make_shared<Writer>(std::move(store), logger_)),
      thread_([writer = writer_] { writer->write_until_closed(); }) {}

BackgroundSaver::~BackgroundSaver() {
  const auto stuck = writer_->await_idle(timed_out_ ? Seconds(0) : timeout_);
  writer_->close();
  if (!stuck) {
    thread_.join();
    return;
  }
  if (!timed_out_) logger_.error("{}", describe_timeout(*stuck, timeout_));
  thread_.detach();
}

bool BackgroundSaver::busy() const {
  return writer_->busy();
}

Snapshot BackgroundSaver::recycle() {
  return writer_->exchange_spare({});
}

void BackgroundSaver::keep_spare(Snapshot snapshot) {
  writer_->exchange_spare(std::move(snapshot));
}

void BackgroundSaver::submit(Snapshot snapshot) {
  timed_out_ = false;
  writer_->enqueue({std::move(snapshot)});
}

void BackgroundSaver::save(Snapshot snapshot) {
  writer_->enqueue({std::move(snapshot), true});
  const auto stuck = writer_->await_idle(timeout_);
  timed_out_ = stuck.has_value();
  if (stuck) throw Error(describe_timeout(*stuck, timeout_));
  if (const auto failure = writer_->take_failure()) std::rethrow_exception(failure);
}

void BackgroundSaver::report_if_stuck(Clock::time_point now) {
  if (!busy()) return;
  if (const auto step = writer_->take_overdue(now, timeout_)) {
    logger_.error("{}; training goes on unsaved", describe_timeout(*step, timeout_));
  }
}

}  // namespace limber
