#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "limber/metrics/profile.hpp"

// Invented clusters whose steps are played out event by event, and so do not follow the fit's
// formula: replicas load data on shared cores, and buckets cross shared buses and links.
namespace limber::test {

/// Rates are in bytes a second.
struct SimulatedCluster {
  std::string_view name;
  int gpus_per_node;
  double gpu_speed;  ///< 1 is a small GPU.
  int cores;         ///< Of a node, shared by its replicas' data loaders and launch threads.
  double bus_rate;
  int gpus_per_switch;  ///< More replicas than this share the bus between sockets.
  double link_gbps;
  double link_latency;  ///< Seconds for one hop between nodes.
  double link_sharing;  ///< The share of the link's rate that each further replica wastes.
  bool hierarchical;    ///< Reduces within nodes and then across them, in place of one ring.
  bool overlaps;        ///< Reduces buckets during the backward pass.
  bool uneven;          ///< Replicas land on nodes at random.
  double noise;         ///< Of one run against another.
};

inline constexpr std::array<SimulatedCluster, 8> kSimulatedClusters{{
    {"8 on NVLink, 200 Gbit/s", 8, 6, 48, 100e9, 8, 200, 8e-6, 0, true, true, false, 0.03},
    {"8 on PCIe, 100 Gbit/s", 8, 3, 24, 8e9, 2, 100, 1e-5, 0, false, true, true, 0.04},
    {"8, few cores, 50 Gbit/s", 8, 2, 12, 5e9, 2, 50, 3e-5, 0.02, true, true, false, 0.05},
    {"4 on PCIe, 100 Gbit/s", 4, 3, 16, 6e9, 2, 100, 1e-5, 0.02, false, true, true, 0.03},
    {"4, no overlap, 25 Gbit/s", 4, 1.5, 16, 10e9, 2, 25, 5e-5, 0.05, true, false, false, 0.05},
    {"4, noisy, 10 Gbit/s", 4, 1, 24, 8e9, 4, 10, 8e-5, 0.15, false, true, true, 0.08},
    {"2 on PCIe, 10 Gbit/s", 2, 1.5, 6, 6e9, 2, 10, 5e-5, 0.1, true, true, false, 0.04},
    {"1 a node, 25 Gbit/s", 1, 2, 8, 10e9, 1, 25, 4e-5, 0, false, true, false, 0.04},
}};

struct SimulatedJob {
  ProfileTable timings;  ///< Five batch sizes on up to five nodes; a row is one run's mean.
  std::int64_t gradient_bytes = 0;
};

/// The seed picks a workload and its luck, alike with any standard library.
SimulatedJob simulate_job(const SimulatedCluster& cluster, unsigned seed);

/// What is fitted, and then asked about.
enum Question {
  kOtherHalf,
  kTenRows,
  kSecondNode,
  kSecondNodeGivenSize,
  kSecondNodeGivenLink,
  kFiveNodes,
  kQuestions
};

struct Accuracy {
  double error = 0;     ///< The mean of |predicted / measured - 1|.
  double width = 0;     ///< The mean of the 90% intervals' high / low.
  double coverage = 0;  ///< The share of timings inside them.
};

/// Means over the jobs of seeds from `first_seed` on. Every other job has no sync times.
std::array<Accuracy, kQuestions> score_fit(const SimulatedCluster& cluster, unsigned first_seed,
                                           unsigned jobs);

double mean_coverage(const std::array<Accuracy, kQuestions>& scores);

}  // namespace limber::test
