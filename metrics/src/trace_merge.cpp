#include "limber/metrics/internal/trace_merge.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <tuple>

#include "json_text.hpp"
#include "limber/base/error.hpp"
#include "limber/base/internal/files.hpp"
#include "limber/metrics/internal/trace.hpp"

namespace limber {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;

constexpr int kMaxDepth = 4;
constexpr std::size_t kMaxFileBytes = std::size_t{256} << 20;

// Times are in microseconds.
struct Event {
  std::string name;
  std::string category;
  int track = 0;
  double begin = 0;
  double end = 0;
};

struct RankTrace {
  TraceOrigin origin;
  std::int64_t base_nanoseconds = 0;
  std::map<int, std::string> tracks;
  std::vector<Event> events;
};

RankTrace read_trace(const fs::path& path) {
  const json root = json::parse(read_small_file(path, kMaxFileBytes).value_or(""));
  const json& own = root.at("limber");
  RankTrace trace{.origin = {.rank = root.at("distributedInfo").at("rank"),
                             .node = own.at("node"),
                             .launch = own.at("launch")},
                  .base_nanoseconds = root.at("baseTimeNanoseconds")};
  if (trace.base_nanoseconds < 0) throw Error("baseTimeNanoseconds is negative");
  for (const json& event : root.at("traceEvents")) {
    if (event.at("ph") == "X") {
      const double begin = event.at("ts");
      trace.events.push_back({event.at("name"), event.at("cat"), event.at("tid"), begin,
                              begin + event.at("dur").get<double>()});
    } else if (event.at("name") == "thread_name") {
      trace.tracks[event.at("tid")] = event.at("args").at("name");
    }
  }
  return trace;
}

void shift(RankTrace& trace, double microseconds) {
  for (Event& event : trace.events) {
    event.begin += microseconds;
    event.end += microseconds;
  }
}

// By the name of their step, which comes before its parts.
std::map<std::string, const Event*> reductions_in(const RankTrace& trace) {
  std::map<std::string, const Event*> reductions;
  const Event* step = nullptr;
  for (const Event& event : trace.events) {
    if (event.track != kStepTrack) continue;
    if (event.name.starts_with(kStepSpanPrefix)) step = &event;
    if (event.name == kReduceSpan && step != nullptr && event.end <= step->end) {
      reductions[step->name] = &event;
    }
  }
  return reductions;
}

// No rank leaves a reduction before all have entered it, which bounds the offset, and they leave it
// at nearly the same time, which estimates it. A shared clock is better than any estimate.
double offset_to(const RankTrace& reference, const RankTrace& trace) {
  const auto theirs = reductions_in(reference);
  double least = -HUGE_VAL;
  double most = HUGE_VAL;
  std::vector<double> estimates;
  for (const auto& [step, own] : reductions_in(trace)) {
    const auto other = theirs.find(step);
    if (other == theirs.end()) continue;
    least = std::max(least, other->second->begin - own->end);
    most = std::min(most, other->second->end - own->begin);
    estimates.push_back(other->second->end - own->end);
  }
  const bool shared_clock = reference.origin.node == trace.origin.node && least <= 0 && 0 <= most;
  if (estimates.empty() || shared_clock) return 0;
  std::ranges::sort(estimates);
  const double median = estimates[estimates.size() / 2];
  return least <= most ? std::clamp(median, least, most) : median;
}

class Merger {
 public:
  // The traces of one window of one launch.
  void add_window(std::vector<RankTrace>& traces) {
    std::ranges::sort(traces, {}, [](const RankTrace& trace) { return trace.origin.rank; });
    for (RankTrace& trace : traces) {
      if (!base_nanoseconds_) base_nanoseconds_ = trace.base_nanoseconds;
      shift(trace, static_cast<double>(trace.base_nanoseconds - *base_nanoseconds_) / 1e3);
      // The lowest rank of a window keeps the offset that it had in an earlier one.
      double& offset = offsets_[{trace.origin.launch, trace.origin.rank}];
      if (trace.origin.rank != traces.front().origin.rank)
        offset = offset_to(traces.front(), trace);
      shift(trace, offset);
      append(trace);
    }
  }

  [[nodiscard]] int ranks() const { return static_cast<int>(ranks_.size()); }

  [[nodiscard]] std::string text() const {
    return fmt::format(
        "{{\"displayTimeUnit\": \"ms\", \"baseTimeNanoseconds\": {}, \"traceEvents\": [{}\n]}}\n",
        base_nanoseconds_.value_or(0), events_);
  }

 private:
  void emit(const std::string& event) { events_.append(events_.empty() ? "\n" : ",\n") += event; }

  void label(const char* kind, int rank, int track, const std::string& name) {
    emit(fmt::format(R"({{"ph": "M", "name": "{}", "pid": {}, "tid": {}, "args": {{"name": {}}}}})",
                     kind, rank, track, json_text(name)));
  }

  void append(const RankTrace& trace) {
    const int rank = trace.origin.rank;
    if (ranks_.insert(rank).second) label("process_name", rank, 0, fmt::format("rank {}", rank));
    // Windows number their threads independently, so tracks are matched by name.
    std::map<int, int> merged_track;
    std::map<std::string, int> namesakes;
    for (const auto& [track, name] : trace.tracks) {
      const int next = kStepTrack + static_cast<int>(tracks_.size());
      const auto [entry, added] = tracks_.try_emplace({rank, name, namesakes[name]++}, next);
      if (added) label("thread_name", rank, next, name);
      merged_track[track] = entry->second;
    }
    for (const Event& event : trace.events) {
      emit(fmt::format(
          R"({{"ph": "X", "cat": {}, "name": {}, "pid": {}, "tid": {}, "ts": {:.3f}, "dur": {:.3f}}})",
          json_text(event.category), json_text(event.name), rank, merged_track[event.track],
          event.begin, event.end - event.begin));
    }
  }

  std::optional<std::int64_t> base_nanoseconds_;
  std::map<std::pair<std::uint64_t, int>, double> offsets_;  // by launch and rank
  std::set<int> ranks_;
  std::map<std::tuple<int, std::string, int>, int> tracks_;
  std::string events_;
};

}  // namespace

std::vector<fs::path> find_traces(const fs::path& folder) {
  std::vector<fs::path> files;
  std::vector<std::pair<fs::path, int>> unvisited{{folder, 0}};
  while (!unvisited.empty()) {
    const auto [next, depth] = unvisited.back();
    unvisited.pop_back();
    std::error_code gone;  // a running job prunes its checkpoints
    for (fs::directory_iterator entry(next, gone), end; entry != end; entry.increment(gone)) {
      const std::string name = entry->path().filename();
      if (entry->is_directory(gone) && depth < kMaxDepth) {
        unvisited.emplace_back(entry->path(), depth + 1);
      } else if (name.starts_with("rank") && name.ends_with(kTraceExtension) &&
                 entry->is_regular_file(gone)) {
        files.push_back(entry->path());
      }
    }
  }
  std::ranges::sort(files, {}, [](const fs::path& file) {
    const std::string parent = file.parent_path();
    return std::tuple(parent.size(), parent, file.filename().string());  // step_9 before step_10
  });
  return files;
}

MergedTrace merge_traces(const std::vector<fs::path>& files) {
  MergedTrace merged;
  Merger merger;
  for (auto file = files.begin(); file != files.end();) {
    std::map<std::uint64_t, std::vector<RankTrace>> by_launch;
    for (const fs::path folder = file->parent_path();
         file != files.end() && file->parent_path() == folder; ++file) {
      try {
        RankTrace trace = read_trace(*file);
        by_launch[trace.origin.launch].push_back(std::move(trace));
        ++merged.files;
      } catch (const std::exception& error) {
        merged.notes.push_back(fmt::format("left out {}: {}", file->string(), error.what()));
      }
    }
    for (auto& [launch, traces] : by_launch) merger.add_window(traces);
  }
  merged.json = merger.text();
  merged.ranks = merger.ranks();
  return merged;
}

}  // namespace limber
