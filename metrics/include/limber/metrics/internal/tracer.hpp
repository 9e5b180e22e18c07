#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <thread>

#include "limber/metrics/internal/nvtx.hpp"
#include "limber/metrics/internal/trace.hpp"
#include "limber/metrics/trace_scope.hpp"

namespace limber {

/// Collects the spans of a window, from any thread, in bounded memory. The thread that makes it is
/// the training thread.
class Tracer : public detail::TraceSwitch {
 public:
  explicit Tracer(std::size_t max_bytes = std::size_t{16} << 20);

  [[nodiscard]] Nvtx& nvtx() { return nvtx_; }

  void open(Clock::time_point now);
  /// Ends the window, and begins the next at `reopen` if that is given.
  Trace close(std::optional<Clock::time_point> reopen = std::nullopt);
  /// Whether the window had better be written in parts.
  [[nodiscard]] bool half_full();

  /// Outside a window these do nothing.
  void add_to_steps(std::string name, Clock::time_point begin, Clock::time_point end);
  void add_to_this_thread(std::string name, Clock::time_point begin, Clock::time_point end);

 private:
  void begin_window(Clock::time_point now);
  void add(Span span);

  const std::size_t max_bytes_;
  const std::thread::id training_thread_ = std::this_thread::get_id();
  Nvtx nvtx_;
  std::mutex mutex_;
  std::optional<Trace> trace_;
  std::map<std::thread::id, int> tracks_;
};

}  // namespace limber
