#include "priors.hpp"

#include <algorithm>

namespace limber::fitting {
namespace {

constexpr double kIntraToInter = -1.5;  // in logarithms: one node reduces about 4 times faster

// Typical values, as logarithms.
struct Scales {
  double compute;
  double batch;
  double network;  // across nodes
};

// The timing of a row that is nearest to its compute alone.
const Timing& least_synchronised(const TimedRow& row) {
  return row.accum ? row.accum : row.unsynced ? row.unsynced : row.optim;
}

Scales scales_of(const TimedRows& rows) {
  const auto shows_compute = [](const TimedRow& row) {
    return row.accum || row.unsynced || row.key.num_nodes == 1;
  };
  const bool any_shows_compute = std::ranges::any_of(rows, shows_compute);
  std::vector<double> computes;
  std::vector<double> batches;
  std::vector<double> intra;
  std::vector<double> inter;
  for (const TimedRow& row : rows) {
    const Timing& compute = least_synchronised(row);
    if (shows_compute(row) || !any_shows_compute) {
      computes.push_back(compute.log_seconds);
      batches.push_back(std::log(row.shape.batch));
    }
    if (!row.optim || row.key.num_replicas == 1) continue;
    const double step = row.optim.seconds();
    const double wait = &compute == &row.optim ? step / 3 : step - compute.seconds();
    (row.key.num_nodes > 1 ? inter : intra).push_back(std::log(std::max(wait, step / 50)));
  }
  const double compute = quantile(computes, 0.5);
  const double network = !inter.empty()   ? quantile(inter, 0.5)
                         : !intra.empty() ? quantile(intra, 0.5) - kIntraToInter
                                          : compute;
  return {compute, quantile(batches, 0.5), network};
}

}  // namespace

bool shows_update_time(const TimedRows& rows) {
  return std::ranges::any_of(rows, [](const auto& row) { return row.accum || row.compute_part; }) &&
         std::ranges::any_of(rows, [](const auto& row) { return bool{row.optim}; });
}

Form make_form(ModelKind kind, const TimedRows& rows) {
  const Scales scales = scales_of(rows);
  const double half_compute = scales.compute - std::log(2);
  if (kind == ModelKind::kPollux) {
    return {
        {kFixedTime, half_compute, 2},
        {kSampleTime, half_compute - scales.batch, 2},
        {kInterTime, scales.network, 2},
        {kInterReplicaTime, -3.5, 2, kInterTime},
        {kIntraTime, kIntraToInter, 2, kInterTime},
        {kIntraReplicaTime, -2, 2, kIntraTime},
        {kOverlap, -2, 1.5},
    };
  }
  // Terms that grow with the job are held tightest: a few small allocations show them poorly,
  // and an error in them grows with the distance from the rows.
  Form form{
      {kFixedTime, half_compute, 1.5},
      {kSampleTime, half_compute - scales.batch, 1.5},
      {kSaturation, -1.5, 1.2},
      {kComputeContention, -3.5, 1.2},
      {kStragglerShare, -2.5, 1.5},  // near 1 where replicas wait for cores
      {kInterTime, scales.network - 0.7, 2},
      {kInterReplicaTime, -6, 1, kInterTime},
      {kTreeTime, -1.6, 0.3, kInterTime},
      {kHopTime, -7, 2.5, kInterTime},  // nothing beside traffic, or most of a small ring's time
      {kIntraTime, kIntraToInter, 1.5, kInterTime},
      {kIntraReplicaTime, -1, 1, kIntraTime},
      {kRingShare, -0.3, 0.5},
      {kLinkContention, -1.4, 1.2},
      {kTwoNodeFactor, 0.12, 0.27},
      {kThreeNodeFactor, 0, 0.15},
      {kOverlap, -2, 1.2},
  };
  const MeasuredRange range = measured_range(rows);
  if (range.max_nodes > 1) form.push_back({kStageOverlap, 1, 1.5});
  if (range.max_replicas_per_node > 2) {  // next to nothing, or much where the cores run out
    form.push_back({kCrowdingCompute, -5.5, 2});
    form.push_back({kCrowdingWait, -5.5, 2});
  }
  if (shows_update_time(rows)) form.push_back({kUpdateTime, scales.compute - 3, 2});
  return form;
}

}  // namespace limber::fitting
