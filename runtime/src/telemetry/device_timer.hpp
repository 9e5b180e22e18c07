#pragma once

#include <array>
#include <bitset>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

#include "common/job_context.hpp"
#include "limber/base/internal/time.hpp"
#include "limber/collective/internal/gpu.hpp"
#include "limber/metrics/step_profiler.hpp"
#include "telemetry/share_timer.hpp"

namespace limber {

enum class StepPoint : std::uint8_t { kStart, kDataReady, kSyncBegan, kSyncEnded, kEnd };

/// Times micro-batches on the GPU, since the host only queues their work and runs ahead of it. It
/// places marks on the trainer's stream and reads them once they have been passed, without waiting.
class DeviceTimer {
 public:
  struct Parts {
    Seconds sync;
    Seconds update;
  };

  /// Gives the trainer's stream, or nothing while no Gradients are on the GPU: only while they are
  /// is it known to exist.
  using StreamFinder = std::function<std::optional<void*>()>;

  DeviceTimer(const JobContext& job, Gpu& gpu, StreamFinder find_stream, ShareTimer& shares);

  /// Does nothing while no Gradients are on the GPU. kStart forgets the earlier points.
  void mark(StepPoint point);
  /// Ends the micro-batch. False if it lacks a mark, and so has not been timed. With a label, its
  /// time goes to the ShareTimer instead of the profile.
  bool commit(StepKind kind, std::int64_t local_bsz, const std::optional<ShareLabel>& label = {});
  /// Of the latest optimizer step that has been read, while Gradients are on the GPU.
  [[nodiscard]] const std::optional<Parts>& latest() const { return latest_; }

 private:
  static constexpr std::size_t kPoints = static_cast<std::size_t>(StepPoint::kEnd) + 1;

  struct Timing {
    std::array<std::unique_ptr<StreamMark>, kPoints> marks;
    std::bitset<kPoints> placed;
    StepKind kind = StepKind::kAccumulation;
    std::int64_t local_bsz = 0;
    std::optional<ShareLabel> label;
  };

  void read_passed();

  Gpu& gpu_;
  StreamFinder find_stream_;
  ShareTimer& shares_;
  StepProfiler profiler_;
  std::optional<Parts> latest_;
  Timing current_;
  std::deque<Timing> unread_;
  std::vector<Timing> spare_;
};

}  // namespace limber
