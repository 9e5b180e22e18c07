#include "output_stream.hpp"

#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <climits>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>
#include <utility>

namespace limber::cli {
namespace {

constexpr std::string_view kEraseLine = "\x1b[K";

bool same_file(int first, int second) {
  struct stat a{};
  struct stat b{};
  return ::fstat(first, &a) == 0 && ::fstat(second, &b) == 0 && a.st_dev == b.st_dev &&
         a.st_ino == b.st_ino;
}

}  // namespace

/// Shared with the writer thread, which a stalled reader can keep alive past the OutputStream.
class OutputStream::Queue {
 public:
  void push(std::string_view text) {
    const std::lock_guard lock(mutex_);
    if (bytes_ == 0) last_progress_ = Clock::now();
    if (bytes_ < kCapacity && bytes_ + text.size() >= kCapacity) full_since_ = Clock::now();
    // A batch of up to PIPE_BUF bytes stays whole even if other programs share the pipe.
    if (batches_.empty() || batches_.back().size() + text.size() > PIPE_BUF) {
      batches_.emplace_back();
    }
    batches_.back() += text;
    bytes_ += text.size();
    while (bytes_ > 2 * kCapacity && batches_.size() > 1) {
      bytes_ -= batches_.front().size();
      lost_ += batches_.front().size();
      batches_.pop_front();
    }
    changed_.notify_one();
  }

  void close() {
    const std::lock_guard lock(mutex_);
    closed_ = true;
    changed_.notify_one();
  }

  void write_until_closed(int descriptor) {
    std::unique_lock lock(mutex_);
    while (true) {
      changed_.wait(lock, [this] { return closed_ || !batches_.empty(); });
      if (closed_) return;
      const std::string batch = std::move(batches_.front());
      batches_.pop_front();
      for (std::string_view rest = batch; !rest.empty();) {
        lock.unlock();
        const ssize_t written = write_some(descriptor, rest.substr(0, PIPE_BUF));
        const bool reader_left = written < 0 && errno == EPIPE;
        lock.lock();
        const std::size_t done = written < 0 ? rest.size() : written;
        if (written < 0 && !reader_left) lost_ += done;
        rest.remove_prefix(done);
        bytes_ -= done;
        last_progress_ = Clock::now();
      }
    }
  }

  struct Status {
    std::size_t bytes;
    std::uint64_t lost;
    Clock::time_point last_progress;
    Clock::time_point full_since;
  };
  Status status() {
    const std::lock_guard lock(mutex_);
    return {bytes_, lost_, last_progress_, full_since_};
  }

 private:
  static ssize_t write_some(int descriptor, std::string_view bytes) {
    while (true) {
      const ssize_t written = ::write(descriptor, bytes.data(), bytes.size());
      if (written >= 0 || (errno != EINTR && errno != EAGAIN)) return written;
      pollfd writable{.fd = descriptor, .events = POLLOUT};
      ::poll(&writable, 1, -1);
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<std::string> batches_;
  std::size_t bytes_ = 0;  ///< With the batch that is being written.
  std::uint64_t lost_ = 0;
  Clock::time_point last_progress_;
  Clock::time_point full_since_;
  bool closed_ = false;
};

OutputStream::OutputStream(int descriptor) : queue_(std::make_shared<Queue>()) {
  std::thread([queue = queue_, descriptor] { queue->write_until_closed(descriptor); }).detach();
}

OutputStream::~OutputStream() {
  queue_->close();
}

void OutputStream::write(std::uint64_t source, std::string_view mark, std::string_view text) {
  std::string bytes;
  if (std::exchange(progress_showing_, false)) bytes += kEraseLine;
  if (open_line_source_ != source) bytes.append(open_line_source_ != 0 ? "\n" : "").append(mark);
  open_line_source_ = text.ends_with('\n') ? 0 : source;
  queue_->push(bytes.append(text));
}

void OutputStream::show_progress(std::string_view text) {
  if (std::exchange(open_line_source_, 0) != 0) queue_->push("\n");
  progress_showing_ = true;
  queue_->push(text);
}

void OutputStream::keep_progress() {
  if (std::exchange(progress_showing_, false)) queue_->push("\n");
}

std::optional<Seconds> OutputStream::full_for() const {
  const Queue::Status status = queue_->status();
  if (status.bytes < kCapacity) return std::nullopt;
  return Clock::now() - status.full_since;
}

bool OutputStream::empty() const {
  return queue_->status().bytes == 0;
}

Seconds OutputStream::stalled_for() const {
  const Queue::Status status = queue_->status();
  return status.bytes == 0 ? Seconds(0) : Seconds(Clock::now() - status.last_progress);
}

std::uint64_t OutputStream::lost_bytes() const {
  return queue_->status().lost;
}

Console::Console() : err_(STDERR_FILENO), terminal_(::isatty(STDERR_FILENO) != 0) {
  if (!same_file(STDOUT_FILENO, STDERR_FILENO)) {
    separate_out_ = std::make_unique<OutputStream>(STDOUT_FILENO);
  }
}

}  // namespace limber::cli
