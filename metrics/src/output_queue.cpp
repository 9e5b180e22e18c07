#include "limber/metrics/internal/output_queue.hpp"

#include <algorithm>
#include <bit>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>

namespace limber {
namespace {

// Bounds the number of small tasks, too.
constexpr std::size_t kMinTaskBytes = 4096;

struct Task {
  std::string what;
  std::size_t bytes = 0;
  std::function<std::string()> write;
};

}  // namespace

struct OutputQueue::Shared {
  Shared(Logger logger, OutputLimits bounds) : log(std::move(logger)), limits(bounds) {}

  // Warnings thin out, since a full disk fails every write. Call it with the lock held.
  [[nodiscard]] std::string note_drop(std::string_view what, std::string_view why) {
    ++drops;
    withheld = fmt::format("dropped {}: {}{}", what, why,
                           drops > 1 ? fmt::format(" ({} dropped so far)", drops) : "");
    return std::has_single_bit(drops) ? std::exchange(withheld, {}) : "";
  }

  void serve() {
    std::unique_lock lock(mutex);
    while (true) {
      changed.wait(lock, [this] { return !tasks.empty() || ending; });
      if (tasks.empty()) return;
      const std::string what = tasks.front().what;
      auto write = std::move(tasks.front().write);
      writing_since = Clock::now();
      lock.unlock();
      std::string said;
      bool failed = false;
      try {
        said = std::exchange(write, nullptr)();
      } catch (const std::exception& error) {
        said = error.what();
        failed = true;
      }
      lock.lock();
      if (abandoned) return;  // the process is ending, and the logger may be gone
      if (failed) said = note_drop(what, said);
      lock.unlock();
      if (!said.empty()) failed ? log.warn("{}", said) : log.info("{}", said);
      lock.lock();
      writing_since.reset();
      bytes -= tasks.front().bytes;
      tasks.pop_front();
      changed.notify_all();
    }
  }

  const Logger log;
  const OutputLimits limits;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Task> tasks;  // the first may be running
  std::size_t bytes = 0;
  std::optional<Clock::time_point> writing_since;
  std::size_t drops = 0;
  std::string withheld;  // the latest drop's warning, if it was thinned out
  bool ending = false;
  bool abandoned = false;
};

OutputQueue::OutputQueue(Logger log, OutputLimits limits)
    : shared_(std::make_shared<Shared>(std::move(log), limits)) {}

OutputQueue::~OutputQueue() {
  if (!thread_.joinable()) return;
  Shared& queue = *shared_;
  std::unique_lock lock(queue.mutex);
  queue.ending = true;
  queue.changed.notify_all();
  const auto deadline = queue.writing_since.value_or(Clock::now()) + queue.limits.patience;
  const bool done = queue.changed.wait_until(lock, deadline, [&] { return queue.tasks.empty(); });
  if (!queue.withheld.empty()) queue.log.warn("{}", queue.withheld);
  if (done) {
    lock.unlock();
    thread_.join();
    return;
  }
  queue.abandoned = true;
  thread_.detach();
  const std::size_t more = queue.tasks.size() - 1;
  queue.log.warn("dropped {}{}: the disk did not take it within {} s", queue.tasks.front().what,
                 more > 0 ? fmt::format(" and {} more", more) : "", queue.limits.patience.count());
}

void OutputQueue::submit(std::string what, std::size_t bytes, std::function<std::string()> write) {
  Shared& queue = *shared_;
  bytes = std::max(bytes, kMinTaskBytes);
  std::unique_lock lock(queue.mutex);
  const bool blocked =
      queue.writing_since && Clock::now() - *queue.writing_since > queue.limits.patience;
  if (blocked || (!queue.tasks.empty() && queue.bytes + bytes > queue.limits.max_bytes)) {
    const std::string warning =
        queue.note_drop(what, blocked ? "the disk is blocked" : "the disk cannot keep up");
    lock.unlock();
    if (!warning.empty()) queue.log.warn("{}", warning);
    return;
  }
  if (!thread_.joinable()) thread_ = std::thread([shared = shared_] { shared->serve(); });
  queue.bytes += bytes;
  queue.tasks.push_back({std::move(what), bytes, std::move(write)});
  lock.unlock();
  queue.changed.notify_all();
}

}  // namespace limber
