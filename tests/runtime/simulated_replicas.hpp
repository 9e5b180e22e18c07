#pragma once

#include <algorithm>
#include <deque>
#include <functional>
#include <random>

#include "batch/replica_balancer.hpp"

namespace limber::test {

/// Replicas whose times are drawn from a seed, under a balancer that hears of them as late as in a
/// job.
struct SimulatedReplicas {
  struct Outcome {
    double seconds = 0;
    double best_seconds = 0;  ///< For the same draws, with the shares that the true costs favour.
  };

  int replicas = 2;
  std::int64_t batch_size = 256;
  std::optional<std::int64_t> cap;
  std::int64_t steps = 1000;
  std::function<ReplicaCost(int rank, std::int64_t step)> cost = [](int, std::int64_t) {
    return ReplicaCost();
  };
  double jitter = 0.05;     ///< The deviation of each time's logarithm.
  double spell_chance = 0;  ///< That a replica falls to half speed in a step,
  double spell_steps = 1;   ///< and for how long on average.

  [[nodiscard]] Outcome run(unsigned seed) const {
    constexpr std::size_t kLagSteps = 4;
    std::mt19937 random(seed);
    const auto happens = [&](double chance) { return std::bernoulli_distribution(chance)(random); };
    const Split split = split_under(batch_size, replicas, cap);
    const Shares even = even_shares(split, replicas);
    KnownSpeeds known;
    ReplicaBalancer balancer(replicas, cap, known);
    balancer.begin({split, {}}, 0);

    Outcome outcome;
    Shares shares = even;
    std::vector<bool> in_spell(replicas);
    std::deque<std::vector<ReplicaTime>> unheard;
    for (std::int64_t step = 1; step <= steps; ++step) {
      std::vector<ReplicaCost> costs;
      std::vector<ReplicaCost> drawn;
      for (int rank = 0; rank < replicas; ++rank) {
        in_spell[rank] = in_spell[rank] ? !happens(1 / spell_steps) : happens(spell_chance);
        drawn.push_back(costs.emplace_back(cost(rank, step)));
        drawn[rank].per_sample *=
            (in_spell[rank] ? 2 : 1) * std::lognormal_distribution(0.0, jitter)(random);
      }
      const double seconds = longest_time(drawn, shares);
      outcome.seconds += seconds;
      outcome.best_seconds += longest_time(drawn, fastest_shares(costs, split, cap));

      std::vector<ReplicaTime>& times = unheard.emplace_back();
      for (int rank = 0; rank < replicas; ++rank) {
        const double own = drawn[rank].seconds(shares[rank]);
        times.push_back({1, step, shares[rank], rank, static_cast<float>(own - drawn[rank].update),
                         static_cast<float>(seconds - own),
                         static_cast<float>(drawn[rank].update)});
      }
      if (unheard.size() <= kLagSteps) continue;
      balancer.observe(unheard.front());
      unheard.pop_front();
      if (const auto move = balancer.take_move()) {
        shares = move->shares.empty() ? even : move->shares;
        balancer.begin({split, move->shares}, step + 1);  // a plan's first step is not timed
      }
    }
    return outcome;
  }
};

}  // namespace limber::test
