#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "batch/lap_timer.hpp"
#include "limber/fit/model.hpp"

namespace limber {

/// Compares the local batches of one allocation on a machine whose speed drifts. The profile's rows
/// were timed at different moments, so only the laps on either side of a change are compared.
class PairedTimings {
 public:
  /// The tables are those of JobRecord, and must outlive this object.
  PairedTimings(const ProfileTable& profile, ProfileTable& steadied_rows, Allocation allocation);

  /// After each optimizer step. Cheap.
  void observe(std::int64_t local_bsz);

  /// Whether the size in use has run a lap since it was taken up.
  [[nodiscard]] bool has_lap() const { return laps_here_ > 0; }

  /// Updates the steadied rows, and returns the profile as if it had all been timed at one speed.
  ProfileTable steady();

  /// The local batches that are due to be timed again, and how much too slow each may look: 0.1
  /// is 10%.
  [[nodiscard]] std::map<std::int64_t, double> doubts() const;

 private:
  // A level is the logarithm of a step's time.
  struct Size {
    double level = 0;    // at the one speed that all sizes share
    double anchor = 0;   // the level as saved, or as first compared
    bool saved = false;  // by an earlier launch
    int visits = 0;      // from here on, in this launch
    std::int64_t laps = 0;
    double lap_level = 0;  // the mean, at whatever speed the machine had
    double pace_sum = 0;
    double mean_sum = 0;
    ProfileRow counted;

    [[nodiscard]] bool is_new_within(std::int64_t most_laps) const;
    /// What its slowest steps add to the level of its pace.
    [[nodiscard]] double surcharge() const;
  };
  struct Pair {
    std::vector<double> differences;  // the larger size's log pace less the smaller's, oldest first
    bool cold = false;
  };
  struct PastLap {
    std::int64_t local_bsz = 0;
    double log_pace = 0;
    bool cold = false;
    double slowness = 0;  // its level less its size's
  };

  void add(const Lap& lap);
  void count(const Lap& lap, Size& size);
  void start_afresh();
  void compare(const PastLap& before, const PastLap& after, bool replace);
  void reconcile();
  [[nodiscard]] bool is_here(const ProfileKey& key) const;
  [[nodiscard]] ProfileTable corrected_profile() const;

  const ProfileTable& profile_;
  ProfileTable& steadied_rows_;
  ProfileKey key_;  // in use
  LapTimer timer_;
  std::optional<PastLap> last_lap_;
  std::optional<PastLap> lap_before_change_;
  std::int64_t laps_here_ = 0;
  std::int64_t laps_ = 0;
  std::int64_t strange_laps_ = 0;  // in a row
  std::int64_t most_strange_laps_;
  double squared_drift_ = 0;  // of laps, each from its size's mean
  std::int64_t drift_laps_ = 0;
  std::map<std::int64_t, Size> sizes_;
  std::map<std::pair<std::int64_t, std::int64_t>, Pair> pairs_;
};

}  // namespace limber
