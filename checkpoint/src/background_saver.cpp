#include "limber/checkpoint/internal/background_saver.hpp"

#include <atomic>
#include <condition_variable>
#include <mutex>
#include <optional>

#include "piece_pipe.hpp"

namespace limber {
namespace {

struct Request {
  std::shared_ptr<const Snapshot> snapshot;
  /// Set if the caller waits. A failure is then thrown to it instead of being logged.
  std::shared_ptr<PiecePipe> pipe;
  Clock::time_point not_before;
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
      if (const Clock::time_point due = waiting_->not_before; Clock::now() < due) {
        changed_.wait_until(lock, due);
        continue;
      }
      Request request = *std::exchange(waiting_, std::nullopt);
      step_ = request.snapshot->step;
      unreported_since_ = Clock::now();
      lock.unlock();
      std::exception_ptr failure = write(std::move(request));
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

  [[nodiscard]] double seconds_per_byte() const { return seconds_per_byte_; }

  void enqueue(Request request) {
    std::unique_lock lock(mutex_);
    const std::optional<Request> replaced = std::exchange(waiting_, std::move(request));
    busy_ = true;
    lock.unlock();
    changed_.notify_all();
  }

  void hurry() {
    const std::lock_guard lock(mutex_);
    if (waiting_) waiting_->not_before = {};
    changed_.notify_all();
  }

  /// The step that is still being written once patience has run out, if any.
  std::optional<std::int64_t> await_idle(Patience& patience) {
    hurry();
    std::unique_lock lock(mutex_);
    if (patience.wait(changed_, lock, [this] { return !busy_; })) return std::nullopt;
    return step_;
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
  // Takes the request, so that its snapshot is let go before the saver counts as idle.
  std::exception_ptr write(Request&& taken) {
    const Request request = std::move(taken);
    const Clock::time_point began = Clock::now();
    std::size_t bytes = 0;
    for (const auto& [name, state] : request.snapshot->states) bytes += state.size();
    const auto more = [&] {
      auto piece = request.pipe ? request.pipe->take() : std::nullopt;
      if (piece) bytes += piece->bytes.size();
      return piece;
    };
    try {
      logger_.debug("saved {}", store_.save(*request.snapshot, more).string());
      seconds_per_byte_ = seconds_since(began) / static_cast<double>(bytes + 1);
    } catch (const std::exception& error) {
      if (request.pipe) {
        request.pipe->abandon();
        return std::current_exception();
      }
      logger_.error("a background save failed: {}", error.what());
    }
    return nullptr;
  }

  CheckpointStore store_;
  const Logger logger_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::optional<Request> waiting_;
  std::int64_t step_ = 0;  // of the latest write
  std::optional<Clock::time_point> unreported_since_;
  std::exception_ptr failure_;
  bool closed_ = false;
  std::atomic<bool> busy_ = false;
  std::atomic<double> seconds_per_byte_ = 0;
};

BackgroundSaver::BackgroundSaver(CheckpointStore store, Seconds timeout, Logger logger)
    : timeout_(timeout),
      logger_(std::move(logger)),
      writer_(std::make_shared<Writer>(std::move(store), logger_)),
      thread_([writer = writer_] { writer->write_until_closed(); }) {}

BackgroundSaver::~BackgroundSaver() {
  Patience patience{timed_out_ ? Seconds(0) : timeout_};
  const auto stuck = writer_->await_idle(patience);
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

void BackgroundSaver::submit(std::shared_ptr<const Snapshot> snapshot, Seconds delay) {
  timed_out_ = false;
  writer_->enqueue({std::move(snapshot), nullptr, deadline_after(delay)});
}

void BackgroundSaver::hurry() {
  writer_->hurry();
}

// NOLINTNEXTLINE(performance-unnecessary-value-param): callers hand the snapshot over
void BackgroundSaver::save(std::shared_ptr<const Snapshot> snapshot, const Producer& more) {
  Patience patience{timeout_};
  const auto attempt = [&] {
    const auto pipe = std::make_shared<PiecePipe>();
    writer_->enqueue({snapshot, pipe});
    try {
      // Once the disk has failed or is too slow, the pipe drops the rest.
      if (more) more([&](const auto& name, auto bytes) { pipe->put(name, bytes, patience); });
    } catch (...) {
      pipe->abandon();
      throw;
    }
    pipe->finish();
    const auto stuck = writer_->await_idle(patience);
    timed_out_ = stuck.has_value();
    if (stuck) throw Error(describe_timeout(*stuck, timeout_));
    if (const auto failure = writer_->take_failure()) std::rethrow_exception(failure);
  };
  while (true) {
    try {
      return attempt();
    } catch (const StreamAgain& error) {
      logger_.debug("{}; trying again", error.what());
    }
  }
}

void BackgroundSaver::flush() {
  Patience patience{timeout_};
  const auto stuck = writer_->await_idle(patience);
  timed_out_ = stuck.has_value();
  if (stuck) throw Error(describe_timeout(*stuck, timeout_));
}

std::optional<double> BackgroundSaver::seconds_per_byte() const {
  const double pace = writer_->seconds_per_byte();
  return pace > 0 ? std::optional(pace) : std::nullopt;
}

void BackgroundSaver::report_if_stuck(Clock::time_point now) {
  if (!busy()) return;
  if (const auto step = writer_->take_overdue(now, timeout_)) {
    logger_.error("{}; training goes on unsaved", describe_timeout(*step, timeout_));
  }
}

}  // namespace limber
