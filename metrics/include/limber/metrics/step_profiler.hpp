#pragma once

#include <chrono>
#include <cstdint>
#include <optional>

#include "limber/metrics/profile.hpp"

namespace limber {

enum class StepKind {
  kAccumulation,  ///< Computes a micro-batch and does not synchronise.
  kOptimizer,     ///< Also reduces and updates.
};

/// Times steps into a profile table. A step that is started but not committed leaves no trace.
class StepProfiler {
 public:
  using TimePoint = std::chrono::steady_clock::time_point;

  /// The table must outlive the profiler.
  StepProfiler(ProfileTable& table, int num_nodes, int num_replicas);

  /// Begins a step, and forgets one that was not committed.
  void start(std::int64_t local_bsz, TimePoint now = TimePoint::clock::now());

  /// Each adds to the started step, in seconds. Only optimizer steps keep sync and update time.
  void add_sync_time(double seconds);
  void add_update_time(double seconds);
  void add_data_wait(double seconds);

  void commit(StepKind kind, TimePoint now = TimePoint::clock::now());

  [[nodiscard]] const ProfileTable& table() const { return *table_; }

 private:
  ProfileRow& started_step(const char* call);

  ProfileTable* table_;
  ProfileKey key_;
  std::optional<TimePoint> started_;
  ProfileRow step_;
};

}  // namespace limber
