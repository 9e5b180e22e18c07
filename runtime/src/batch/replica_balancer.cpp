#include "batch/replica_balancer.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

namespace limber {
namespace {

// Windows of steps double from one to the other: short ones see a large change soon, and long ones
// a small one at all.
constexpr std::size_t kShortestWindow = 8;
constexpr std::size_t kLongestWindow = 128;
// A move must save this much of a step, by so many standard errors.
constexpr double kMinGain = 0.01;
constexpr double kStandardErrors = 3;
// One that saves less than this part of what it promised has followed a passing disturbance.
constexpr double kMinKeptPromise = 0.25;
// After this many steps without a move, what speaks against trying one is halved.
constexpr std::size_t kMemorySteps = 512;
// A change of a share by this part is trusted as much as all that was known of its overhead.
constexpr double kTellingChange = 0.2;
constexpr double kMaxFixedPart = 0.99;
constexpr double kMinSeconds = 1e-9;

double ratio(std::int64_t after, std::int64_t before) {
  return static_cast<double>(after) / static_cast<double>(before);
}

}  // namespace

ReplicaBalancer::ReplicaBalancer(int replicas, std::optional<std::int64_t> cap, KnownSpeeds& known)
    : replicas_(replicas), cap_(cap), known_(known), costs_(known.costs) {
  costs_.resize(replicas);
  for (const ReplicaCost& cost : costs_) overheads_.push_back(cost.overhead);
}

// A split that accumulates more than the cap demands is holding its micro-batches back on purpose.
std::optional<std::int64_t> ReplicaBalancer::cap_for(Split split) const {
  if (split == split_under(split.batch_size, replicas_, cap_)) return cap_;
  return split.local_bsz(replicas_);
}

Shares ReplicaBalancer::shares_for(Split split) const {
  if (least_share(split, replicas_) == 0) return {};
  Shares fastest = fastest_shares(costs_, split, cap_for(split));
  const double even = longest_time(costs_, even_shares(split, replicas_));
  return longest_time(costs_, fastest) < (1 - kMinGain) * even ? std::move(fastest) : Shares();
}

void ReplicaBalancer::begin(const Plan& plan, std::int64_t steps_done) {
  if (plan.split != split_) trial_.reset();
  before_ = steps_.size() < kShortestWindow ? std::vector<Typical>() : summarize(kShortestWindow);
  split_ = plan.split;
  shares_ = plan.shares.empty() ? even_shares(split_, replicas_) : plan.shares;
  began_after_ = steps_done;
  steps_.clear();
  observed_ = 0;
  moving_ = false;
  move_.reset();
}

bool ReplicaBalancer::settled() const {
  return known_.steps_observed >= kShortestWindow && !moving_;
}

void ReplicaBalancer::observe(std::span<const ReplicaTime> times) {
  ++known_.steps_observed;
  if (moving_ || times.front().step <= began_after_ || least_share(split_, replicas_) == 0) return;
  steps_.emplace_front(times.begin(), times.end());
  if (steps_.size() > kLongestWindow) steps_.pop_back();
  if (++observed_ == kShortestWindow && !before_.empty()) learn_overheads();
  if (trial_) trial_->gains += gain(times, trial_->left, shares_);
  if (observed_ % kMemorySteps == 0) {
    patience_ /= 2;
    for (double& overhead : overheads_) overhead /= 2;
  }
  // A window is looked at again once a quarter of it is new.
  for (std::size_t window = kLongestWindow; window >= kShortestWindow && !moving_; window /= 2) {
    if (window <= steps_.size() && observed_ % (window / 4) == 0) consider(window);
  }
}

template <class Measure>
double ReplicaBalancer::median(std::size_t window, int rank, const Measure& measure) const {
  std::vector<double> values(window);
  for (std::size_t step = 0; step < window; ++step) {
    values[step] = static_cast<double>(measure(steps_[step][rank]));
  }
  const auto middle = values.begin() + std::ssize(values) / 2;
  std::ranges::nth_element(values, middle);
  return (*middle + *std::max_element(values.begin(), middle)) / 2;
}

std::vector<ReplicaBalancer::Typical> ReplicaBalancer::summarize(std::size_t window) const {
  std::vector<Typical> typical;
  for (int rank = 0; rank < replicas_; ++rank) {
    const auto of = [&](const auto& measure) { return median(window, rank, measure); };
    typical.push_back(
        {{std::llround(of([](const ReplicaTime& time) { return time.share.samples; })),
          std::llround(of([](const ReplicaTime& time) { return time.share.micro_batches; }))},
         std::max(kMinSeconds, of([](const ReplicaTime& time) { return time.compute; }))});
  }
  return typical;
}

// Speeds drift, so only the steps on either side of a change tell a fixed cost from a sample's.
// Only accumulation needs to know it: other shares converge without, and a wrong one overshoots.
void ReplicaBalancer::learn_overheads() {
  const std::vector<Typical> after = summarize(kShortestWindow);
  for (int rank = 0; rank < replicas_; ++rank) {
    const Share old = before_[rank].share;
    if (after[rank].share.micro_batches == old.micro_batches) continue;
    const double if_per_sample = ratio(after[rank].share.samples, old.samples);
    const double if_fixed = ratio(after[rank].share.micro_batches, old.micro_batches);
    const double contrast = if_fixed - if_per_sample;
    const double measured = after[rank].compute / before_[rank].compute;

    const double local_bsz = ratio(old.samples, old.micro_batches);
    const double believed = overheads_[rank] / (overheads_[rank] + local_bsz);
    const double surprise = measured - if_per_sample - believed * contrast;
    const double fixed_part = std::clamp(
        believed + surprise * contrast / (contrast * contrast + kTellingChange * kTellingChange),
        0.0, kMaxFixedPart);
    overheads_[rank] = local_bsz * fixed_part / (1 - fixed_part);
  }
}

// By medians, since no share makes up for a stall.
std::vector<ReplicaCost> ReplicaBalancer::fit(std::size_t window) const {
  std::vector<ReplicaCost> costs(replicas_);
  for (int rank = 0; rank < replicas_; ++rank) {
    ReplicaCost& cost = costs[rank];
    cost.overhead = overheads_[rank];
    cost.update = median(window, rank, [](const ReplicaTime& time) { return time.update; });
    cost.per_sample = median(window, rank, [&](const ReplicaTime& time) {
      return std::max<double>(kMinSeconds, time.compute) / cost.work(time.share);
    });
  }
  return costs;
}

// The part of a step that one set of shares would have saved against another.
double ReplicaBalancer::gain(std::span<const ReplicaTime> times, const Shares& from,
                             const Shares& to) const {
  const auto replay = [&](const Shares& shares) {
    double longest = kMinSeconds;
    double transfer = std::numeric_limits<double>::max();  // the last to arrive does not wait
    for (int rank = 0; rank < replicas_; ++rank) {
      const ReplicaCost cost{.overhead = overheads_[rank]};
      const double scale = cost.work(shares[rank]) / cost.work(shares_[rank]);
      longest = std::max(longest, scale * times[rank].compute + times[rank].update);
      transfer = std::min<double>(transfer, times[rank].sync);
    }
    return longest + transfer;
  };
  const double before = replay(from);
  const double after = replay(to);
  return (before - after) / std::max(before, after);
}

// A lower bound on its mean. Step by step, since in each the noise makes another replica last.
double ReplicaBalancer::sure_gain(std::size_t window, const Shares& from, const Shares& to) const {
  double sum = 0;
  double sum_sqr = 0;
  for (std::size_t step = 0; step < window; ++step) {
    const double each = gain(steps_[step], from, to);
    sum += each;
    sum_sqr += each * each;
  }
  const auto count = static_cast<double>(window);
  const double variance = std::max(0.0, sum_sqr - sum * sum / count) / (count - 1);
  return sum / count - kStandardErrors * std::sqrt(variance / count);
}

void ReplicaBalancer::consider(std::size_t window) {
  std::vector<ReplicaCost> costs = fit(window);
  const auto gain_of = [&](const Shares& shares) {
    return longest_time(costs, shares_) / longest_time(costs, shares) - 1;
  };
  const Shares even = even_shares(split_, replicas_);
  const Shares fastest = fastest_shares(costs, split_, cap_for(split_));
  const bool evens = sure_gain(window, even, fastest) < kMinGain;
  const Shares& best = evens ? even : fastest;
  const double promised = sure_gain(window, shares_, best);
  if (promised <= (evens ? 0 : kMinGain)) return;

  // Counted in steps saved, so that small disturbances do not delay the answer to a large change.
  const double evidence = promised * static_cast<double>(window);
  if (evidence < patience_ && window < kLongestWindow) {
    // Going back takes no patience.
    if (!trial_ || sure_gain(window, shares_, trial_->left) <= 0) return;
    move_to(trial_->left, trial_->costs_left, gain_of(trial_->left));
    trial_.reset();
    return;
  }
  // The way back leads to the last shares that proved their worth.
  Trial next = trial_failed() ? Trial{trial_->left, trial_->costs_left, promised, evidence}
                              : Trial{shares_, costs_, promised, evidence};
  move_to(best, evens ? std::vector<ReplicaCost>(replicas_) : costs, gain_of(best));
  trial_ = std::move(next);
}

bool ReplicaBalancer::trial_failed() const {
  return trial_ &&
         trial_->gains < kMinKeptPromise * trial_->promised_gain * static_cast<double>(observed_);
}

void ReplicaBalancer::move_to(const Shares& shares, std::vector<ReplicaCost> costs,
                              double predicted_gain) {
  if (trial_failed()) {
    patience_ = std::max(patience_, 2 * trial_->evidence);
  } else if (trial_ && trial_->gains > patience_) {
    patience_ /= 2;
  }
  move_ = {shares == even_shares(split_, replicas_) ? Shares() : shares, predicted_gain};
  moving_ = true;
  known_.costs = costs_ = std::move(costs);
}

}  // namespace limber
