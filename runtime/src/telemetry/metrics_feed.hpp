#pragma once

#include <map>
#include <memory>
#include <string>

#include "common/batch_sums.hpp"
#include "common/job_context.hpp"
#include "common/names.hpp"
#include "limber/base/internal/time.hpp"
#include "limber/metrics/internal/history.hpp"
#include "limber/metrics/internal/output_queue.hpp"
#include "limber/runtime/internal/job_record.hpp"

namespace limber {

/// The training thread's time since the launch.
using TimeSpent = PerActivity<Clock::duration>;

/// Rank 0's points for TensorBoard and the report. Each sums up the steps since the one before, so
/// the output does not grow with the speed of the loop.
class MetricsFeed {
 public:
  MetricsFeed(const JobContext& job, const TimeSpent& spent, Clock::time_point launched);

  void add_scalar(std::string_view name, double value, std::int64_t step);
  /// They come a few steps late.
  void add_batch_means(const BatchSums& sums);
  void note_straggler(int rank) { straggler_ = rank; }
  void end_step(const LoaderRecord& loader, Clock::time_point now);
  void finish(int exit_code, Clock::time_point now);

 private:
  struct Files;
  struct Mean {
    double sum = 0;
    std::int64_t count = 0;
    std::int64_t step = 0;  // of the latest value
  };
  using Means = std::map<std::string, Mean, std::less<>>;
  struct Mark {
    std::int64_t step = 0;
    std::int64_t samples = 0;
    double progress = 0;
    TimeSpent spent{};
  };

  [[nodiscard]] Mark mark() const;
  [[nodiscard]] std::map<std::string, double> values_since(const Mark& before) const;
  static void add_to(Means& means, std::string_view name, double value, std::int64_t step);
  /// With those means, which start afresh, and none of Limber's values.
  Point take_means(Means& means, Clock::time_point now) const;
  Point take_point(Clock::time_point now);
  void write(Point point);
  void publish_record();

  const JobContext& job_;
  const TimeSpent& spent_;
  Clock::time_point launched_;
  double launch_time_;  // since 1970
  std::shared_ptr<Files> files_;
  OutputQueue queue_;

  Mark last_point_;
  Clock::time_point point_due_;
  Clock::time_point record_due_;
  const LoaderRecord* loader_ = nullptr;  // of the latest step
  double progress_ = 0;                   // after it
  double useful_samples_ = 0;             // since the last point
  CurveNames names_{"the name given to job.scalar"};
  Means scalars_;
  Means batch_means_;                 // kept apart where points fall on multiples of a step
  std::int64_t batch_means_due_ = 0;  // that multiple, if there are any
  std::optional<int> straggler_;
};

}  // namespace limber
