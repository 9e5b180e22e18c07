#include "limber/metrics/internal/trace.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <iterator>

#include "json_text.hpp"

namespace limber {
namespace {

using std::chrono::nanoseconds;

// Times count from a multiple of this, about 12 days, and in eighths of a microsecond. Both keep
// them exact in a reader's doubles, where a rounding error would make neighbours overlap.
constexpr std::chrono::seconds kBasePeriod{1 << 20};
constexpr nanoseconds kTick{125};

}  // namespace

std::string encode_trace(const Trace& trace, const TraceOrigin& origin) {
  const nanoseconds opened = trace.opened_by_wall_clock.time_since_epoch();
  const nanoseconds base = opened - opened % kBasePeriod;
  const auto microseconds = [&](Clock::time_point time) {
    return static_cast<double>((opened - base + (time - trace.opened)) / kTick) / 8;
  };

  std::string text;
  const auto out = std::back_inserter(text);
  // Holistic Trace Analysis finds the rank by searching for it, with the space, from the top.
  fmt::format_to(out, R"({{"schemaVersion": 1,
"distributedInfo": {{"backend": "limber", "rank": {0}, "world_size": {1}}},
"limber": {{"launch": {2}, "node": {3}, "dropped_spans": {4}}},
"displayTimeUnit": "ms", "baseTimeNanoseconds": {5},
"traceEvents": [
{{"ph": "M", "name": "process_name", "pid": {0}, "tid": 0, "args": {{"name": "rank {0}"}}}})",
                 origin.rank, origin.replicas, origin.launch, origin.node, trace.dropped,
                 base.count());
  for (int track = kStepTrack; const std::string& name : trace.tracks) {
    fmt::format_to(out, R"(,
{{"ph": "M", "name": "thread_name", "pid": {}, "tid": {}, "args": {{"name": {}}}}})",
                   origin.rank, track++, json_text(name));
  }

  // A span is recorded after those inside it, but viewers want it before them.
  std::vector<const Span*> order;
  order.reserve(trace.spans.size());
  for (const Span& span : trace.spans) order.push_back(&span);
  std::ranges::reverse(order);
  std::ranges::stable_sort(order, [](const Span* a, const Span* b) {
    return a->begin != b->begin ? a->begin < b->begin : a->end > b->end;
  });
  for (const Span* span : order) {
    const bool step_part = span->track == kStepTrack && !span->name.starts_with(kStepSpanPrefix);
    const double begin = microseconds(span->begin);
    fmt::format_to(out, R"(,
{{"ph": "X", "cat": "{}", "name": {}, "pid": {}, "tid": {}, "ts": {:.3f}, "dur": {:.3f}, "args": {{}}}})",
                   step_part ? "cpu_op" : "user_annotation", json_text(span->name), origin.rank,
                   span->track, begin, microseconds(span->end) - begin);
  }
  text += "\n]}\n";
  return text;
}

}  // namespace limber
