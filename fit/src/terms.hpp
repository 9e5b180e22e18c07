#pragma once

#include <algorithm>
#include <array>
#include <cmath>
#include <cstdint>
#include <string_view>

#include "limber/fit/model.hpp"

namespace limber::fitting {

// The model's terms and its formula. Model files hold the terms by name, so neither a name nor
// its place in the formula may change. Pollux's model, and each earlier format, is the case of
// some terms left neutral.
enum Term {
  kFixedTime,
  kSampleTime,
  kSaturation,
  kUpdateTime,
  kComputeContention,
  kStragglerShare,
  kIntraTime,
  kIntraReplicaTime,
  kInterTime,
  kInterReplicaTime,
  kTreeTime,
  kHopTime,
  kRingShare,
  kLinkContention,
  kTwoNodeFactor,
  kThreeNodeFactor,
  kOverlap,
  kCrowdingCompute,  // this and the later ones came with format 2
  kCrowdingWait,
  kCrowdingTime,
  kCrowdingCarry,
  kStageOverlap,
  kNumTerms
};

template <class T>
using Terms = std::array<T, kNumTerms>;

struct TermInfo {
  std::string_view name;
  std::string_view pollux_name;  ///< Empty if Pollux's model lacks the term.
  std::string_view unit;
  std::string_view meaning;
  double neutral = 0;  ///< The value at which it has no effect.
  double least = 0;
  double most = 1e30;
};

inline constexpr Terms<TermInfo> kTermInfo{{
    {"fixed_time", "alpha_c", "s", "compute time of the smallest micro-batch"},
    {"sample_time", "beta_c", "s/sample", "compute time per sample"},
    {"saturation", "", "", "how well small batches hide in the fixed time (1: not)", 1, 1, 3},
    {"update_time", "", "s", "the optimizer's update"},
    {"compute_contention", "", "", "added share of compute per doubling of replicas on a node"},
    {"straggler_share", "", "", "wait for the slowest replica, as a share of compute"},
    {"intra_time", "alpha_r", "s", "reduction between two replicas on one node"},
    {"intra_replica_time", "beta_r", "s/replica", "its growth per further replica"},
    {"inter_time", "alpha_n", "s", "reduction between two replicas across nodes"},
    {"inter_replica_time", "beta_n", "s/replica", "its growth per further replica"},
    {"tree_time", "", "s", "its growth per doubling of nodes"},
    {"hop_time", "", "s/node", "its growth per further node"},
    {"ring_share", "", "", "growth of a replica's traffic in a large ring (1: it doubles)"},
    {"link_contention", "", "", "added share of traffic time per doubling of replicas on a node"},
    {"two_node_factor", "", "", "traffic time when two nodes share one path", 1, 1e-30},
    {"three_node_factor", "", "", "traffic time when three nodes are all neighbours", 1, 1e-30},
    {"overlap", "gamma", "", "how well compute hides the reduction (1: not)", 1, 1, 10},
    {"crowding_compute", "", "", "added share of compute per replica on a node, from the third"},
    {"crowding_wait", "", "", "the same, of the wait for the slowest replica"},
    {"crowding_time", "", "s/replica", "growth of the reduction across nodes per replica on each"},
    {"crowding_carry", "", "", "how much of a node's own reduction remains across nodes (1: all)"},
    {"stage_overlap", "", "", "how well that and the traffic hide each other (1: not)", 1, 1, 3},
}};

/// On the fullest node, if they are spread evenly.
inline int replicas_per_node(Allocation allocation) {
  return (allocation.num_replicas - 1) / allocation.num_nodes + 1;
}

/// What the formula needs of an allocation and a local batch, worked out once.
struct Shape {
  Shape(Allocation where, std::int64_t local_bsz)
      : allocation(where),
        batch(static_cast<double>(local_bsz)),
        crowding(std::log2(static_cast<double>(where.num_replicas) / where.num_nodes)),
        per_node(replicas_per_node(where)),
        tree_depth(std::log2(where.num_nodes / 2.0)),
        slowest(std::sqrt(std::log(where.num_replicas))) {}

  Allocation allocation;
  double batch;
  double crowding;
  int per_node;
  double tree_depth;
  double slowest;  ///< How the expected maximum of the replicas' times grows with their number.
};

/// Factors for what measurements at a batch size or an allocation showed beyond the terms.
struct Factors {
  double compute = 1;
  double network = 1;
  double step = 1;     ///< On the whole optimizer step.
  double traffic = 1;  ///< On the part of the network time that is spent between nodes.
};

template <class T>
struct StepTimes {
  T compute;  ///< An accumulation step.
  T update;
  T network;
  T optim;
};

/// (a^power + b^power)^(1/power): the sum at power 1, and towards the larger as power grows.
template <class T>
T blend(const T& a, const T& b, const T& power) {
  using std::exp;
  using std::log;
  const T& larger = a < b ? b : a;
  const T& smaller = a < b ? a : b;
  if (!(smaller > 0.0)) return larger;
  return larger * exp(log(1.0 + exp(power * log(smaller / larger))) / power);
}

/// 2(K - 1) / K at a share of 1.
template <class T>
T ring_factor(const Terms<T>& t, int replicas) {
  return 1.0 + t[kRingShare] * ((replicas - 2.0) / replicas);
}

/// The reduction among the replicas of one node, which crowd its bus.
template <class T>
T node_time(const Terms<T>& t, int replicas) {
  if (replicas == 1) return T(0.0);
  return t[kIntraTime] * ring_factor(t, replicas) + t[kIntraReplicaTime] * (replicas - 2.0);
}

template <class T>
T network_time(const Terms<T>& t, const Shape& shape, double traffic_factor) {
  const auto [nodes, replicas] = shape.allocation;
  if (nodes == 1) return node_time(t, replicas);

  T traffic =
      t[kInterTime] * ring_factor(t, replicas) * (1.0 + t[kLinkContention] * shape.crowding);
  if (nodes == 2) traffic *= t[kTwoNodeFactor];
  if (nodes == 3) traffic *= t[kThreeNodeFactor];
  const T across = traffic + t[kTreeTime] * shape.tree_depth + t[kHopTime] * (nodes - 2.0) +
                   t[kInterReplicaTime] * (replicas - 2.0) +
                   t[kCrowdingTime] * (1.0 * replicas / nodes - 1);
  return blend<T>(across * traffic_factor, t[kCrowdingCarry] * node_time(t, shape.per_node),
                  t[kStageOverlap]);
}

/// T is double, or a dual number that carries derivatives.
template <class T>
StepTimes<T> step_times(const Terms<T>& t, const Shape& shape, Factors factors) {
  const double crowd = std::max(shape.per_node - 2, 0);
  const T slowdown = (1.0 + t[kComputeContention] * shape.crowding + t[kCrowdingCompute] * crowd) *
                     factors.compute;
  const T compute =
      blend<T>(t[kFixedTime], t[kSampleTime] * shape.batch, t[kSaturation]) * slowdown;
  const T update = t[kUpdateTime] * slowdown;
  const T network = network_time(t, shape, factors.traffic) * factors.network;
  T waiting = compute * t[kStragglerShare] * shape.slowest;
  if (crowd > 0) waiting += compute * t[kCrowdingWait] * crowd;
  T optim = blend(compute, network, t[kOverlap]) + waiting + update;
  if (factors.step != 1) optim = std::max<T>(optim * factors.step, compute + update);
  return {compute, update, network, optim};
}

}  // namespace limber::fitting
