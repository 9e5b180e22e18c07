#pragma once

#include <chrono>
#include <cstdint>
#include <deque>
#include <string>
#include <string_view>
#include <vector>

#include "limber/base/internal/time.hpp"

namespace limber {

/// Steps and their parts have this track to themselves; each thread with scopes has another.
inline constexpr int kStepTrack = 1;
inline constexpr std::string_view kStepSpanPrefix = "ProfilerStep#";
inline constexpr const char* kReduceSpan = "reduce";
inline constexpr std::string_view kTraceExtension = ".pt.trace.json";

struct Span {
  std::string name;
  int track = kStepTrack;
  Clock::time_point begin;
  Clock::time_point end;
};

/// What one rank recorded in one window.
struct Trace {
  Clock::time_point opened;
  std::chrono::system_clock::time_point opened_by_wall_clock;
  std::vector<std::string> tracks;  ///< Their names, from kStepTrack on.
  std::deque<Span> spans;
  std::size_t bytes = 0;     ///< That the spans take.
  std::int64_t dropped = 0;  ///< Spans that did not fit.
};

struct TraceOrigin {
  int rank = 0;
  int replicas = 1;
  int node = 0;  ///< Ranks of one node share a clock.
  std::uint64_t launch = 0;
};

/// Chrome-trace JSON, with the habits of PyTorch's profiler that its readers rely on.
std::string encode_trace(const Trace& trace, const TraceOrigin& origin);

}  // namespace limber
