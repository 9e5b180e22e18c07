#include "gaps.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "priors.hpp"

namespace limber::fitting {
namespace {

DataGap link_gap(const FitOptions& options) {
  DataGap gap{"the cost of reducing across nodes: there is no multi-node row",
              "time optimizer steps on 2 nodes, and on 4 if you may use that many"};
  if (options.link_gbps) {
    gap.unknown +=
        fmt::format(", so it follows from sending {:.4g} MB at {:g} Gbit/s",
                    static_cast<double>(*options.gradient_bytes) / 1e6, *options.link_gbps);
  } else {
    gap.unknown += ", so the network is taken to be fast";
    gap.measurement += ". Until then it helps to give the link's speed (--link-gbps)";
    if (!options.gradient_bytes) gap.measurement += " and the gradient's size (--gradient-mb)";
  }
  return gap;
}

void add_network_gaps(const TimedRows& rows, const FitOptions& options,
                      std::vector<DataGap>& gaps) {
  std::set<int> intra_replicas;
  std::set<Allocation> inter;
  bool shows_compute = false;
  for (const TimedRow& row : rows) {
    shows_compute = shows_compute || row.accum || row.unsynced || row.key.num_replicas == 1;
    if (!row.optim || row.key.num_replicas == 1) continue;
    if (row.key.num_nodes == 1) {
      intra_replicas.insert(row.key.num_replicas);
    } else {
      inter.insert(row.shape.allocation);
    }
  }
  if (!shows_compute) {
    gaps.push_back({"how a step divides into compute and reduction: no row has a sync time",
                    "record sync_time, or time one replica alone"});
  }
  if (intra_replicas.empty()) {
    gaps.push_back({"the cost of reducing within a node: no row has several replicas on one node",
                    "time optimizer steps with 2 replicas on 1 node"});
  } else if (const int only = *intra_replicas.begin(); intra_replicas.size() == 1) {
    gaps.push_back(
        {fmt::format("how reducing within a node grows: only {} replicas were timed", only),
         fmt::format("time {} replicas on 1 node", only == 2 ? 4 : 2)});
  }
  if (inter.empty()) {
    gaps.push_back(link_gap(options));
    return;
  }
  const int most_nodes = inter.rbegin()->num_nodes;
  // Two and three nodes have factors of their own, so they say little about growth.
  const auto shows_growth = [&](Allocation a) {
    return a.num_nodes >= 4 && a.num_nodes < most_nodes;
  };
  if (std::ranges::none_of(inter, shows_growth)) {
    gaps.push_back({"how reducing across nodes grows: that takes two node counts of 4 or more",
                    fmt::format("time {} nodes", 2 * std::int64_t{most_nodes})});
  }
  const auto crowding = [](Allocation a) { return 1.0 * a.num_replicas / a.num_nodes; };
  const auto [least, most] = std::ranges::minmax(inter, {}, crowding);
  if (crowding(least) == crowding(most)) {
    gaps.push_back({fmt::format("how replicas compete for a node's link: every multi-node row has "
                                "{:.3g} per node",
                                crowding(most)),
                    fmt::format("time {} nodes with {} on each", most.num_nodes,
                                crowding(most) > 1 ? "1 replica" : "2 replicas")});
  }
}

}  // namespace

std::vector<DataGap> find_gaps(const TimedRows& rows, const FitOptions& options) {
  std::vector<DataGap> gaps;
  const MeasuredRange range = measured_range(rows);
  const auto largest = static_cast<double>(range.max_local_bsz);
  if (largest < 1.5 * static_cast<double>(range.min_local_bsz)) {
    gaps.push_back({fmt::format("how compute grows with the batch: every local batch is {}{}",
                                range.min_local_bsz == range.max_local_bsz ? "" : "close to ",
                                range.max_local_bsz),
                    fmt::format("time a local batch of {:.0f}", 2 * largest)});
  }
  add_network_gaps(rows, options, gaps);
  if (std::ranges::none_of(rows, [](const TimedRow& row) { return bool{row.optim}; })) {
    gaps.push_back({"the optimizer's update time: only accumulation steps were timed",
                    "time optimizer steps too"});
  } else if (!shows_update_time(rows)) {
    gaps.push_back(
        {"the optimizer's update time, which counts as compute: no accumulation step "
         "was timed",
         "time a run that accumulates gradients"});
  }
  return gaps;
}

}  // namespace limber::fitting
