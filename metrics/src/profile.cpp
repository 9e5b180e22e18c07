#include "limber/metrics/profile.hpp"

namespace limber {

ProfileRow& ProfileRow::operator+=(const ProfileRow& other) {
  accum_count += other.accum_count;
  accum_step_time += other.accum_step_time;
  optim_count += other.optim_count;
  optim_step_time += other.optim_step_time;
  optim_sync_time += other.optim_sync_time;
  optim_update_time += other.optim_update_time;
  data_wait_time += other.data_wait_time;
  accum_step_time_sqr += other.accum_step_time_sqr;
  optim_step_time_sqr += other.optim_step_time_sqr;
  return *this;
}

}  // namespace limber
