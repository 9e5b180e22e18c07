#include "batch/shares.hpp"

#include <algorithm>
#include <cmath>

namespace limber {
namespace {

// Batch norm cannot train on one sample.
constexpr std::int64_t kLeastShare = 2;
// Enough to tell apart the times of any two shares.
constexpr int kBisections = 48;

// The most samples that a replica completes in `seconds`, which may be negative.
double samples_within(const ReplicaCost& cost, double seconds, double cap) {
  const double work = (seconds - cost.update) / cost.per_sample;
  const double full = std::floor(work / (cost.overhead + cap));
  const double rest = work - full * (cost.overhead + cap) - cost.overhead;
  return full * cap + std::max(0.0, std::floor(rest));
}

}  // namespace

double longest_time(std::span<const ReplicaCost> costs, const Shares& shares) {
  double longest = 0;
  for (std::size_t rank = 0; rank < costs.size(); ++rank) {
    longest = std::max(longest, costs[rank].seconds(shares[rank]));
  }
  return longest;
}

Shares even_shares(Split split, int replicas) {
  Shares shares;
  for (int rank = 0; rank < replicas; ++rank) {
    shares.push_back(StepLayout{split, rank, replicas}.share());
  }
  return shares;
}

std::int64_t least_share(Split split, int replicas) {
  return std::min(kLeastShare, split.batch_size / (replicas * split.micro_batches));
}

Shares fastest_shares(std::span<const ReplicaCost> costs, Split split,
                      std::optional<std::int64_t> cap) {
  const std::int64_t batch_size = split.batch_size;
  const std::int64_t local_bsz = cap.value_or(batch_size);
  const auto least = static_cast<double>(least_share(split, static_cast<int>(costs.size())));
  const auto samples_of = [&](const ReplicaCost& cost, double seconds) {
    return std::llround(std::clamp(samples_within(cost, seconds, static_cast<double>(local_bsz)),
                                   least, static_cast<double>(batch_size)));
  };
  const auto total = [&](double seconds) {
    std::int64_t sum = 0;
    for (const ReplicaCost& cost : costs) sum += samples_of(cost, seconds);
    return sum;
  };

  double too_short = 0;
  double enough = 2 * longest_time(costs, even_shares(split, static_cast<int>(costs.size())));
  for (int round = 0; round < kBisections; ++round) {
    const double middle = (too_short + enough) / 2;
    (total(middle) < batch_size ? too_short : enough) = middle;
  }
  // What is missing goes to those that can take it in the time between the two.
  std::int64_t missing = batch_size - total(too_short);
  Shares shares;
  for (const ReplicaCost& cost : costs) {
    const std::int64_t certain = samples_of(cost, too_short);
    const std::int64_t more = std::min<std::int64_t>(missing, samples_of(cost, enough) - certain);
    missing -= more;
    shares.push_back({certain + more, divide_up(certain + more, local_bsz)});
  }
  return shares;
}

Shares shortened_shares(const Plan& plan, std::int64_t samples) {
  const auto replicas = static_cast<int>(plan.shares.size());
  const std::int64_t least = least_share(plan.split, replicas);
  const std::int64_t spare = samples - replicas * least;
  if (spare <= 0) return {};
  const std::int64_t planned_spare = plan.split.batch_size - replicas * least;
  Shares shares;
  // Rounding the running sum leaves nothing over.
  std::int64_t planned = 0;
  std::int64_t given = 0;
  for (const Share& share : plan.shares) {
    planned += share.samples - least;
    const std::int64_t more = planned * spare / planned_spare - given;
    given += more;
    shares.push_back({least + more, divide_up(least + more, share.local_bsz())});
  }
  return shares;
}

}  // namespace limber
