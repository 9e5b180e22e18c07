#include "limber/metrics/internal/tracer.hpp"

#include <pthread.h>

#include <algorithm>
#include <array>
#include <ranges>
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
  auto& owner = static_cast<Tracer&>(tracer);
  owner.begin_scope(name_);
  tracer_ = &tracer;
  owner.nvtx().push_scope(name_.c_str());
}

void TraceScope::end() noexcept {
  auto& tracer = static_cast<Tracer&>(*tracer_);
  tracer.nvtx().pop_scope();
  try {
    tracer.end_scope(name_);
  } catch (const std::bad_alloc&) {  // NOLINT(bugprone-empty-catch): only the span is lost
  }
}

Tracer::Tracer(std::size_t max_bytes) : max_bytes_(max_bytes) {
  on = nvtx_.attached();
}

void Tracer::open(Clock::time_point now) {
  const std::scoped_lock lock(mutex_);
  begin_window(now, std::chrono::system_clock::now() - (Clock::now() - now));
  cut_ = now;
}

void Tracer::begin_window(Clock::time_point now, std::chrono::system_clock::time_point wall_now) {
  trace_ = {.opened = now, .opened_by_wall_clock = wall_now, .tracks = {"steps"}};
  tracks_.clear();
  on = true;
}

Trace Tracer::close(std::optional<Clock::time_point> reopen) {
  const std::scoped_lock lock(mutex_);
  const Clock::time_point now = Clock::now();
  for (const OpenScope& scope : std::views::reverse(open_scopes_)) add_scope(scope, now);
  cut_ = now;
  Trace trace = std::exchange(trace_, std::nullopt).value_or(Trace());
  if (reopen) {
    // With the same offset between the clocks, the halves of a cut scope do not overlap.
    begin_window(*reopen, trace.opened_by_wall_clock + (*reopen - trace.opened));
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

void Tracer::begin_scope(const std::string& name) {
  const std::thread::id thread = std::this_thread::get_id();
  std::string thread_name = thread == training_thread_ ? "training thread" : name_of_this_thread();
  const std::scoped_lock lock(mutex_);
  open_scopes_.push_back({&name, Clock::now(), thread, std::move(thread_name)});
}

void Tracer::end_scope(const std::string& name) {
  const std::scoped_lock lock(mutex_);
  const auto found = std::ranges::find(open_scopes_, &name, &OpenScope::name);
  const OpenScope scope = std::move(*found);
  open_scopes_.erase(found);
  add_scope(scope, Clock::now());
}

void Tracer::add_scope(const OpenScope& scope, Clock::time_point end) {
  if (!trace_) return;
  const int next_track = kStepTrack + static_cast<int>(trace_->tracks.size());
  const auto [entry, added] = tracks_.try_emplace(scope.thread, next_track);
  if (added) trace_->tracks.push_back(scope.thread_name);
  add({*scope.name, entry->second, std::max(scope.began, cut_), end});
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
