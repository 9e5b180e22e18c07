#pragma once

#include <atomic>
#include <string>
#include <string_view>

namespace limber {

namespace detail {

/// The part of a tracer that a scope reads inline.
struct TraceSwitch {
  std::atomic<bool> on = false;
};

}  // namespace detail

/// Shows in traces, and to an attached NVTX profiler, as a span from here to the end of the block.
/// It must end on the thread where it began. While nothing is recording, it costs a branch.
class [[nodiscard]] TraceScope {
 public:
  /// Trainers call Job::scope.
  TraceScope(detail::TraceSwitch& tracer, std::string_view name) {
    if (tracer.on.load(std::memory_order_relaxed)) begin(tracer, name);
  }
  TraceScope(const TraceScope&) = delete;
  TraceScope& operator=(const TraceScope&) = delete;
  ~TraceScope() {
    if (tracer_ != nullptr) end();
  }

 private:
  void begin(detail::TraceSwitch& tracer, std::string_view name);
  void end() noexcept;

  detail::TraceSwitch* tracer_ = nullptr;
  std::string name_;
};

}  // namespace limber
