#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "limber/metrics/internal/memory.hpp"
#include "telemetry/scheduled_output.hpp"

namespace limber {

/// How to measure Limber's own large buffers, by their names in a snapshot.
using OwnBuffers = std::map<std::string, std::function<std::uint64_t()>>;

/// Takes memory snapshots on schedule, and when memory runs out. A rank that is not chosen does
/// nothing.
class MemorySnapshots {
 public:
  MemorySnapshots(const JobContext& job, OwnBuffers buffers);

  std::shared_ptr<void> watch(const std::string& name, std::function<std::uint64_t()> bytes);

  void end_step(std::int64_t step) {
    if (output_.schedule().covers(step)) write(measure(step));
  }
  /// An exception is leaving the step. By the time its kind is known, the trainer's objects are
  /// gone, so this is when to measure.
  void note_unwinding() noexcept;
  void note_failure(const std::exception& error);
  void finish(int exit_code) const;

 private:
  struct Source {
    std::string name;
    std::function<std::uint64_t()> bytes;
  };

  [[nodiscard]] MemorySnapshot measure(std::int64_t step) const;
  void write(MemorySnapshot snapshot);

  const JobContext& job_;
  OwnBuffers buffers_;
  bool chosen_;
  ScheduledOutput output_;
  std::vector<std::weak_ptr<Source>> sources_;
  std::optional<MemorySnapshot> while_unwinding_;
};

}  // namespace limber
