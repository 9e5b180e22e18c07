#include "limber/metrics/internal/tracer.hpp"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <utility>

namespace limber {
namespace {

constexpr std::size_t kMaxNameBytes = 256;

std::string name_of_this_thread() {
  std::array<char, 32> name{};
  pthread_getname_np(pthread_self(), name.data(), name.size());
  return name.data();
}

}  // namespace

void TraceScope::begin(detail::TraceSwitch& tracer, std::string_view name) {
  name_ = name.substr(0, kMaxNameBytes);
  tracer_ = &tracer;
  static_cast<Tracer&>(tracer).nvtx().push_scope(name_.c_str());
  began_ = Clock::now();
}

void TraceScope::end() noexcept {
  const Clock::time_point now = Clock::now();
  auto& tracer = static_cast<Tracer&>(*tracer_);
  tracer.nvtx().pop_scope();
  try {
    tracer.add_to_this_thread(std::move(name_), began_, now);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): only the span is lost
  }
}

Tracer::Tracer(std::size_t max_bytes) : max_bytes_(max_bytes) {
  on = nvtx_.attached();
}

void Tracer::open(Clock::time_point now) {
  const std::scoped_lock lock(mutex_);
  begin_window(now);
}

void Tracer::begin_window(Clock::time_point now) {
  const auto wall_now = std::chrono::system_clock::now();
  trace_ = {
      .opened = now, .opened_by_wall_clock = wall_now - (Clock::now() - now), .tracks = {"steps"}};
  tracks_.clear();
  on = true;
}

Trace Tracer::close(std::optional<Clock::time_point> reopen) {
  const std::scoped_lock lock(mutex_);
  Trace trace = std::exchange(trace_, std::nullopt).value_or(Trace());
  if (reopen) {
    begin_window(*reopen);
  } else {
    on = nvtx_.attached();
  }
  return trace;
}

bool Tracer::half_full() {
  const std::scoped_lock lock(mutex_);
  return trace_ && trace_->bytes > max_bytes_ / 2;
}

void Tracer::add_to_steps(std::string name, Clock::time_point begin, Clock::time_point end) {
  const std::scoped_lock lock(mutex_);
  if (trace_) add({std::move(name), kStepTrack, begin, end});
}

void Tracer::add_to_this_thread(std::string name, Clock::time_point begin, Clock::time_point end) {
  const std::scoped_lock lock(mutex_);
  if (!trace_ || end < trace_->opened) return;
  const int next_track = kStepTrack + static_cast<int>(trace_->tracks.size());
  const auto [entry, added] = tracks_.try_emplace(std::this_thread::get_id(), next_track);
  if (added) {
    trace_->tracks.push_back(entry->first == training_thread_ ? "training thread"
                                                              : name_of_this_thread());
  }
  add({std::move(name), entry->second, std::max(begin, trace_->opened), end});
}

// Scopes leave the last quarter to the steps.
void Tracer::add(Span span) {
  const std::size_t bytes = trace_->bytes + sizeof(Span) + span.name.size();
  if (bytes > (span.track == kStepTrack ? max_bytes_ : max_bytes_ / 4 * 3)) {
    ++trace_->dropped;
    return;
  }
  trace_->spans.push_back(std::move(span));
  trace_->bytes = bytes;
}

}  // namespace limber
