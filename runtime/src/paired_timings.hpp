#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "lap_timer.hpp"

namespace limber {

/// Compares the local batches of one launch on a machine whose speed drifts. The profile's rows
/// were timed at different moments, so only the laps on either side of a change are compared.
class PairedTimings {
 public:
  /// What `profile` holds now is from earlier launches. It must outlive this object.
  PairedTimings(const ProfileTable& profile, int num_nodes, int num_replicas);

  /// After each optimizer step. Cheap.
  void observe(std::int64_t local_bsz);

  /// Whether the size in use has run a lap since it was taken up.
  [[nodiscard]] bool has_lap() const { return laps_here_ > 0; }

  /// The profile, with this allocation's rows as if they had all been timed at one speed.
  [[nodiscard]] ProfileTable steadied() const;

  /// The local batches that are due to be timed again, and how much too slow each may look: 0.1
  /// is 10%.
  [[nodiscard]] std::map<std::int64_t, double> doubts() const;

 private:
  // Paces are logarithms throughout.
  struct Size {
    double anchor = 0;  // as saved, or as first compared
    double steady_pace = 0;
    bool saved = false;  // by an earlier launch
    int visits = 0;      // in this launch
    std::int64_t laps = 0;
    double mean_pace = 0;
    ProfileRow unstalled;

    [[nodiscard]] bool is_cold() const;
  };
  struct Pair {
    std::vector<double> differences;  // the larger size's pace less the smaller's, oldest first
    bool cold = false;
  };
  struct LastLap {
    std::int64_t local_bsz;
    double pace;
    bool cold;
  };

  void add(const Lap& lap);
  void start_afresh();
  void compare(const LastLap& before, const LastLap& after);
  void reconcile();
  [[nodiscard]] double drift() const;
  [[nodiscard]] double slowness() const;

  const ProfileTable& profile_;
  ProfileKey key_;  // in use
  LapTimer timer_;
  std::optional<LastLap> last_lap_;
  std::int64_t laps_here_ = 0;
  std::int64_t laps_ = 0;
  std::int64_t strange_laps_ = 0;  // in a row
  bool started_afresh_ = false;
  double squared_drift_ = 0;  // summed over laps, each from its size's mean
  std::map<std::int64_t, Size> sizes_;
  std::map<std::pair<std::int64_t, std::int64_t>, Pair> pairs_;
};

}  // namespace limber
