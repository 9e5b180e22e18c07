#include "limber/metrics/step_profiler.hpp"

#include <cmath>

#include "limber/base/internal/check.hpp"
#include "limber/base/internal/time.hpp"

namespace limber {
namespace {

double checked(const char* field, double seconds) {
  require(std::isfinite(seconds) && seconds >= 0, field, seconds, "be a finite, non-negative time");
  return seconds;
}

}  // namespace

StepProfiler::StepProfiler(ProfileTable& table, int num_nodes, int num_replicas)
    : table_(&table), key_{num_nodes, num_replicas} {
  require(num_nodes >= 1, "num_nodes", num_nodes, "be at least 1");
  require(num_replicas >= num_nodes, "num_replicas", num_replicas, "be at least num_nodes");
}

void StepProfiler::start(std::int64_t local_bsz, TimePoint now) {
  require(local_bsz >= 1, "local_bsz", local_bsz, "be at least 1");
  key_.local_bsz = local_bsz;
  started_ = now;
  step_ = {};
}

void StepProfiler::add_sync_time(double seconds) {
  started_step("add_sync_time").optim_sync_time += checked("sync time", seconds);
}

void StepProfiler::add_update_time(double seconds) {
  started_step("add_update_time").optim_update_time += checked("update time", seconds);
}

void StepProfiler::add_data_wait(double seconds) {
  started_step("add_data_wait").data_wait_time += checked("data wait", seconds);
}

void StepProfiler::commit(StepKind kind, TimePoint now) {
  ProfileRow& step = started_step("commit");
  const double seconds = checked("step time", seconds_between(*started_, now));
  if (kind == StepKind::kOptimizer) {
    step.optim_count = 1;
    step.optim_step_time = seconds;
    step.optim_step_time_sqr = seconds * seconds;
  } else {
    step = {.accum_count = 1,
            .accum_step_time = seconds,
            .data_wait_time = step.data_wait_time,
            .accum_step_time_sqr = seconds * seconds};
  }
  (*table_)[key_] += step;
  started_.reset();
}

ProfileRow& StepProfiler::started_step(const char* call) {
  if (!started_) throw UsageError(fmt::format("StepProfiler::{} needs a started step", call));
  return step_;
}

}  // namespace limber
