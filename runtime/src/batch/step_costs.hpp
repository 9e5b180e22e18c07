#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "common/step_layout.hpp"
#include "limber/fit/model.hpp"
#include "limber/runtime/internal/job_record.hpp"

namespace limber {

/// The profile, with the rows that StepCosts has corrected for drift in place of their raw ones.
ProfileTable steadied_profile(const JobRecord& record);

/// Estimates what a step costs at each local batch of one allocation, on a machine whose speed
/// drifts. A Kalman filter takes the logarithm of each lap's pace for the sum of two unknowns: the
/// machine's slowness, which wanders, and the size's level, which stays. What a lap takes beyond
/// its pace is booked as irregular time.
class StepCosts {
 public:
  /// `record` must outlive this object.
  StepCosts(JobRecord& record, Allocation allocation);

  /// After each optimizer step, with the seconds since the one before. Allocates only for new
  /// sizes.
  void observe(Split split, std::optional<double> seconds);

  /// Whether the size in use has run a lap since it was taken up.
  [[nodiscard]] bool has_lap() const { return laps_here_ > 0; }

  /// Updates the record, and returns its corrected_profile.
  ProfileTable steady();

  /// The local batches that are due to be timed again, and how much too slow each may look: 0.1
  /// is 10%.
  [[nodiscard]] std::map<std::int64_t, double> doubts() const;

 private:
  static constexpr std::size_t kLegs = 4;

  struct Lap {
    std::array<ProfileRow, kLegs> legs;  // a step each, unless a device reports several at once
    std::size_t legs_done = 0;
    std::int64_t steps = 0;
    double seconds = 0;
  };
  struct Unknown {
    double mean = 0;
    std::vector<double> covariances;
    double with_lap = 0;  // its covariance with the latest lap
  };
  struct Size {
    std::size_t unknown = 0;
    ProfileRow legs;
    double timed_at = 0;  // the lasting slowness
    bool cold = false;    // visited only once
  };

  Size& add_size(std::int64_t local_bsz, double level, double deviation);
  void finish(const Lap& lap, std::int64_t micro_batches);
  void filter(std::size_t level, double log_pace);
  void forget_stale_sizes();
  [[nodiscard]] bool is_held() const;
  [[nodiscard]] double staleness(const Size& size) const;

  JobRecord& record_;
  ProfileKey key_;  // in use
  ProfileRow seen_;
  Lap lap_;
  std::int64_t laps_ = 0;
  std::int64_t laps_here_ = 0;

  std::vector<Unknown> unknowns_;  // the slowness, then the levels
  std::map<std::int64_t, Size> sizes_;
  double last_log_pace_ = 0;
  double unrest_;  // the mean squared change from lap to lap
  double lasting_slowness_ = 0;
  double mean_slowness_ = 0;
};

}  // namespace limber
