#include "corrections.hpp"

#include <algorithm>

namespace limber::fitting {
namespace {

constexpr std::size_t kMostCorrections = 256;
constexpr double kLargestOffset = 0.7;      // a factor of 2
constexpr double kLargestLoneOffset = 0.2;  // one row that is further off is taken for an outlier
constexpr double kLeastNoise = 0.005;
constexpr double kLeastNetworkShare = 0.2;  // of a step, for its error to say much of the network
constexpr std::size_t kMostKnots = 8;       // of an anchor

// log(measured / predicted) for one row.
struct Miss {
  double offset;
  bool many_steps;
};

// The median, but of two middle values the one nearer to 0, so that two rows must agree.
double cautious_median(const std::vector<Miss>& misses) {
  std::vector<double> offsets;
  offsets.reserve(misses.size() + 1);
  for (const Miss& miss : misses) offsets.push_back(miss.offset);
  if (offsets.size() % 2 == 0) offsets.push_back(0);
  return quantile(offsets, 0.5);
}

// Each group's common miss as a factor, shrunk towards 1 by as much as noise could explain it.
template <class Key>
std::map<Key, double> common_factors(const std::map<Key, std::vector<Miss>>& groups) {
  if (groups.empty() || groups.size() > kMostCorrections) return {};
  std::map<Key, double> offsets;
  std::vector<double> differences;
  for (const auto& [key, misses] : groups) {
    const double offset = std::clamp(cautious_median(misses), -kLargestOffset, kLargestOffset);
    const bool believed =
        misses.size() > 1 || (misses.front().many_steps && std::abs(offset) < kLargestLoneOffset);
    offsets[key] = believed ? offset : 0;
    for (std::size_t i = 1; i < misses.size(); ++i) {
      differences.push_back(std::abs(misses[i].offset - misses[i / 2].offset));
    }
  }
  // The median difference of two normal values is about their deviation.
  const double noise = std::max(differences.empty() ? 0 : quantile(differences, 0.5), kLeastNoise);
  const auto noise_variance = [&](const Key& key) {
    return 1.5 * noise * noise / static_cast<double>(groups.at(key).size());  // of a median
  };
  double signal = 0;
  for (const auto& [key, offset] : offsets) signal += offset * offset - noise_variance(key);
  signal /= static_cast<double>(offsets.size());
  if (signal <= 0) return {};

  std::map<Key, double> factors;
  for (const auto& [key, offset] : offsets) {
    factors[key] = std::exp(offset * signal / (signal + noise_variance(key)));
  }
  return factors;
}

StepTimes<double> predict(const Terms<double>& terms, const Corrections& corrections,
                          const TimedRow& row) {
  return step_times(terms, row.shape, corrections.at(row.shape.allocation, row.key.local_bsz));
}

// Groups the rows' misses in compute by key_of(row).
template <class KeyOf>
auto compute_misses(const Terms<double>& terms, const Corrections& corrections,
                    const TimedRows& rows, KeyOf key_of) {
  std::map<decltype(key_of(rows.front())), std::vector<Miss>> groups;
  for (const TimedRow& row : rows) {
    const StepTimes<double> times = predict(terms, corrections, row);
    const auto add = [&](const Timing& timing, double predicted) {
      groups[key_of(row)].push_back({timing.log_seconds - std::log(predicted), row.many_steps});
    };
    if (row.unsynced) {
      add(row.unsynced, times.compute + times.update);
    } else if (row.optim && row.key.num_replicas == 1) {
      add(row.optim, times.optim);
    } else if (row.accum) {
      add(row.accum, times.compute);
    }
  }
  return groups;
}

// A running median of one allocation's misses, so that a lone outlier leads no neighbour astray.
BatchFactors smoothed(const std::map<std::int64_t, double>& misses) {
  const std::vector<std::pair<std::int64_t, double>> points(misses.begin(), misses.end());
  const std::size_t count = points.size();
  const std::size_t knots = std::min(count, kMostKnots);
  const std::size_t window = std::min(count, 2 * (count / knots) + 1);
  std::vector<std::size_t> middles;
  std::vector<double> offsets;
  for (std::size_t knot = 0; knot < knots; ++knot) {
    const std::size_t middle = middles.emplace_back((2 * knot + 1) * count / (2 * knots));
    const std::size_t first = std::min(middle - std::min(middle, window / 2), count - window);
    std::vector<Miss> near;
    for (std::size_t i = first; i < first + window; ++i) near.push_back({points[i].second, true});
    offsets.push_back(cautious_median(near));
  }
  if (count == 1 && std::abs(offsets[0]) >= kLargestLoneOffset) return {};
  if (knots >= 4) {  // Tukey's rule lets an end follow a trend that its neighbours show
    const auto end = [&](std::size_t own, std::size_t next, std::size_t after) {
      const double trend = 3 * offsets[next] - 2 * offsets[after];
      offsets[own] = quantile({points[middles[own]].second, offsets[next], trend}, 0.5);
    };
    end(0, 1, 2);
    end(knots - 1, knots - 2, knots - 3);
  }
  BatchFactors factors;
  for (std::size_t knot = 0; knot < knots; ++knot) {
    factors[points[middles[knot]].first] =
        std::exp(std::clamp(offsets[knot], -kLargestOffset, kLargestOffset));
  }
  return factors;
}

}  // namespace

Corrections correct_batches(const Terms<double>& terms, const TimedRows& rows) {
  const auto batch_of = [](const TimedRow& row) { return row.key.local_bsz; };
  return {.batches = common_factors(compute_misses(terms, {}, rows, batch_of))};
}

void correct_allocations(const Terms<double>& terms, const TimedRows& rows,
                         Corrections& corrections) {
  const auto allocation_of = [](const TimedRow& row) { return row.shape.allocation; };
  for (const auto& [allocation, factor] :
       common_factors(compute_misses(terms, corrections, rows, allocation_of))) {
    corrections.allocations[allocation].compute = factor;
  }

  std::map<Allocation, std::vector<Miss>> network_misses;
  for (const TimedRow& row : rows) {
    const StepTimes<double> times = predict(terms, corrections, row);
    const double blended = blend(times.compute, times.network, terms[kOverlap]);
    // The slope of log(step time) by log(network time).
    const double share = std::pow(times.network / blended, terms[kOverlap]) * blended / times.optim;
    if (!row.optim || share < kLeastNetworkShare) continue;
    network_misses[row.shape.allocation].push_back(
        {(row.optim.log_seconds - std::log(times.optim)) / share, row.many_steps});
  }
  for (const auto& [allocation, factor] : common_factors(network_misses)) {
    corrections.allocations[allocation].network = factor;
  }
}

void add_anchors(const Terms<double>& terms, const TimedRows& rows, Corrections& corrections) {
  const auto compute_of = [&](Allocation allocation) {
    const auto found = corrections.allocations.find(allocation);
    return found == corrections.allocations.end() ? 1 : found->second.compute;
  };
  std::map<Allocation, std::map<std::int64_t, double>> misses;
  for (const TimedRow& row : rows) {
    if (!row.optim) continue;
    const Allocation allocation = row.shape.allocation;
    const Factors factors{compute_of(allocation) *
                          factor_at(corrections.batches, row.key.local_bsz)};
    misses[allocation][row.key.local_bsz] =
        row.optim.log_seconds - std::log(step_times(terms, row.shape, factors).optim);
  }
  if (misses.size() > kMostCorrections) return;
  for (const auto& [allocation, by_batch] : misses) {
    corrections.anchors.add(allocation, {compute_of(allocation), smoothed(by_batch)});
  }
}

}  // namespace limber::fitting
