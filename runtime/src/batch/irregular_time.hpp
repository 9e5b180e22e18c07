#pragma once

#include <cstdint>

#include "limber/runtime/internal/job_record.hpp"

namespace limber {

/// Books what some steps took beyond their regular pace: stalls, work that only some steps do, and
/// the trainer's work between steps. The longest burst is held back, so a stall counts only once
/// it recurs.
void book_irregular_time(CostRecord& record, const ProfileKey& key, std::int64_t steps,
                         std::int64_t micro_batches, double seconds);

/// `rows` with the booked time spread over their steps and samples. It is pooled over all sizes,
/// since few of them run long enough to see rare work twice.
ProfileTable with_irregular_time(ProfileTable rows, const ProfileTable& booked);

/// Seconds for one of the row's optimizer steps.
inline double mean_step(const ProfileRow& row) {
  return row.optim_step_time / static_cast<double>(row.optim_count);
}

}  // namespace limber
