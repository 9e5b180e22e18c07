#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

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

  /// Before a window: scopes that begin from now on show in it if they last until it opens.
  void warm_up() { on = true; }
  void open(Clock::time_point now);
  /// Ends the window, cutting the scopes that go on, and begins the next at `reopen` if given.
  Trace close(std::optional<Clock::time_point> reopen = std::nullopt);
  /// Whether the window had better be written in parts.
  [[nodiscard]] bool half_full();

  /// Outside a window this does nothing.
  void add_to_steps(std::string name, Clock::time_point begin, Clock::time_point end);

  /// `name` must stay where it is, and stands for the scope, until end_scope on the same thread.
  void begin_scope(const std::string& name);
  void end_scope(const std::string& name);

 private:
  struct OpenScope {
    const std::string* name;
    Clock::time_point began;
    std::thread::id thread;
    std::string thread_name;
  };

  void begin_window(Clock::time_point now, std::chrono::system_clock::time_point wall_now);
  void add_scope(const OpenScope& scope, Clock::time_point end);
  void add(Span span);

  const std::size_t max_bytes_;
  const std::thread::id training_thread_ = std::this_thread::get_id();
  Nvtx nvtx_;
  std::mutex mutex_;
  std::optional<Trace> trace_;
  std::map<std::thread::id, int> tracks_;
  std::vector<OpenScope> open_scopes_;
  Clock::time_point cut_;  // scopes show from here on
};

}  // namespace limber
