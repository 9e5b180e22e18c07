#include "telemetry/device_timer.hpp"

#include <algorithm>

namespace limber {
namespace {

constexpr std::size_t slot(StepPoint point) {
  return static_cast<std::size_t>(point);
}

}  // namespace

DeviceTimer::DeviceTimer(const JobContext& job, Gpu& gpu, StreamFinder find_stream,
                         ShareTimer& shares)
    : gpu_(gpu),
      find_stream_(std::move(find_stream)),
      shares_(shares),
      profiler_(job.record.profile, job.plane.num_nodes(), job.plane.size()) {}

void DeviceTimer::mark(StepPoint point) {
  if (point == StepPoint::kStart) current_.placed.reset();
  const std::optional<void*> stream = find_stream_();
  if (!stream) {
    latest_.reset();
    return;
  }
  std::unique_ptr<StreamMark>& mark = current_.marks[slot(point)];
  if (!mark) mark = gpu_.make_mark();
  mark->place(*stream);
  current_.placed.set(slot(point));
}

bool DeviceTimer::commit(StepKind kind, std::int64_t local_bsz,
                         const std::optional<ShareLabel>& label) {
  mark(StepPoint::kEnd);
  const bool reduced = kind == StepKind::kOptimizer;
  if (current_.placed.count() != (reduced ? kPoints : kPoints - 2)) return false;
  if (reduced) read_passed();
  current_.kind = kind;
  current_.local_bsz = local_bsz;
  current_.label = label;
  unread_.push_back(std::exchange(current_, {}));
  if (!spare_.empty()) {
    current_.marks = std::move(spare_.back().marks);
    spare_.pop_back();
  }
  return true;
}

void DeviceTimer::read_passed() {
  const auto passed = [](const Timing& timing) {
    for (std::size_t point = kPoints; point-- > 0;) {
      if (timing.placed[point] && !timing.marks[point]->passed()) return false;
    }
    return true;
  };
  for (; !unread_.empty() && passed(unread_.front()); unread_.pop_front()) {
    Timing& timing = unread_.front();
    const auto seconds = [&](StepPoint from, StepPoint to) {
      return std::max(0.0, timing.marks[slot(to)]->seconds_after(*timing.marks[slot(from)]));
    };
    MicroBatchTime time{.whole = seconds(StepPoint::kStart, StepPoint::kEnd),
                        .data = seconds(StepPoint::kStart, StepPoint::kDataReady)};
    if (timing.kind == StepKind::kOptimizer) {
      time.sync = seconds(StepPoint::kSyncBegan, StepPoint::kSyncEnded);
      time.update = seconds(StepPoint::kSyncEnded, StepPoint::kEnd);
      latest_ = {Seconds(time.sync), Seconds(time.update)};
    }
    timing.label ? shares_.add(*timing.label, time)
                 : add_to_profile(profiler_, timing.kind, timing.local_bsz, time);
    spare_.push_back(std::move(timing));
  }
}

}  // namespace limber
