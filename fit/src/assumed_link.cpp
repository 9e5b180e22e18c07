#include "assumed_link.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

namespace limber::fitting {
namespace {

constexpr double kBytesPerGigabit = 1e9 / 8;
constexpr double kLinkEfficiency = 0.45;  // of its speed, what a reduction gets
constexpr double kUsualTreeShare = 0.2;
constexpr double kUsualContention = 0.05;

// As shares of the shortest micro-batch's compute, which is the rows' best sign of a model's size.
constexpr double kUsualTraffic = 0.3;
constexpr double kUsualLatency = 0.02;

// Deviations of the traffic time's logarithm. Fast networks hide behind compute, so little is lost
// by guessing one, with a long way up.
constexpr double kKnownLink = 0.45;
constexpr double kLinkOfTwoNodes = 0.25;

struct UsualLink {
  double gbps;
  double deviation;
  double deviation_given_size;
};

// Nodes of many GPUs are built for training, and seldom have a slow network.
constexpr int kMostOnSmallNode = 4;
constexpr UsualLink kOfSmallNodes{50, 1.55, 1.5};
constexpr UsualLink kOfLargeNodes{100, 1.25, 0.95};

struct Traffic {
  double seconds;  // between two replicas on two nodes, each of which sends the gradient once
  double deviation;
};

Traffic expected_traffic(const TimedRows& rows, const FitOptions& options,
                         const Terms<double>& terms) {
  const MeasuredRange range = measured_range(rows);
  const UsualLink link =
      range.max_replicas_per_node > kMostOnSmallNode ? kOfLargeNodes : kOfSmallNodes;
  const Shape shortest({1, 1}, range.min_local_bsz);
  const double compute = step_times(terms, shortest, {}).compute;
  const double usual = std::hypot(kUsualTraffic * compute, terms[kIntraTime] / 2);
  if (!options.gradient_bytes) return {usual, link.deviation};
  const double sending =
      static_cast<double>(*options.gradient_bytes) /
      (kLinkEfficiency * kBytesPerGigabit * options.link_gbps.value_or(link.gbps));
  if (!options.link_gbps) return {std::sqrt(usual * sending), link.deviation_given_size};
  return {sending + kUsualLatency * compute, kKnownLink};
}

}  // namespace

bool shows_link(const TimedRows& rows) {
  return std::ranges::any_of(
      rows, [](const TimedRow& row) { return row.optim && row.key.num_nodes > 1; });
}

void assume_link(const TimedRows& rows, const FitOptions& options, detail::ModelState& state) {
  Terms<double>& terms = state.terms;
  const Traffic traffic = expected_traffic(rows, options, terms);
  if (options.link_gbps) {
    // Pollux's model has no place for a node's own cost but these.
    state.pollux.alpha_n = std::max(traffic.seconds, state.pollux.alpha_r);
    state.pollux.beta_n = state.pollux.beta_r;
  }
  if (state.kind == ModelKind::kPollux) {
    terms = from_pollux(state.pollux);
    return;
  }
  const auto assume = [&](Term term, double value) {
    terms[term] = value;
    state.uncertainty.covariance[term] = {};
    for (Terms<double>& row : state.uncertainty.covariance) row[term] = 0;
  };
  assume(kInterTime, traffic.seconds);
  assume(kInterReplicaTime, 0);
  assume(kTreeTime, kUsualTreeShare * traffic.seconds);
  assume(kHopTime, 0);
  assume(kLinkContention, kUsualContention);
  assume(kTwoNodeFactor, 1);
  assume(kThreeNodeFactor, 1);
  assume(kCrowdingCarry, 1);
  assume(kStageOverlap, 2);
  state.uncertainty.unmeasured_link = traffic.deviation;
}

void assume_growth(detail::ModelState& state) {
  Terms<double>& terms = state.terms;
  terms[kCrowdingTime] = 2 * std::exchange(terms[kInterReplicaTime], 0);
  terms[kTreeTime] = kUsualTreeShare * terms[kInterTime];
  Terms<Terms<double>>& covariance = state.uncertainty.covariance;
  std::swap(covariance[kCrowdingTime], covariance[kInterReplicaTime]);
  for (Terms<double>& row : covariance) std::swap(row[kCrowdingTime], row[kInterReplicaTime]);
  state.uncertainty.unmeasured_link = kLinkOfTwoNodes;
}

}  // namespace limber::fitting
