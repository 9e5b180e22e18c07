// The batch controller on seeded workloads, against the best schedule that hindsight allows.

#include <gtest/gtest.h>

#include <algorithm>
#include <array>

#include "simulated_job.hpp"

namespace limber::test {
namespace {

struct Troubles {
  const char* name;
  bool jitter = false;
  bool drift = false;
  bool stalls = false;
  bool chores = false;
  bool bursts_of_data = false;
  bool shards = false;
  bool cold_starts = false;
};

void PrintTo(const Troubles& troubles, std::ostream* out) {
  *out << troubles.name;
}

// Steps of 0.1 ms to a second, and a noise scale that grows tenfold over about 3,000 of them.
double share_of_hindsight(const Troubles& troubles, std::uint32_t seed) {
  std::mt19937 random(seed);
  const auto between = [&](double least, double most) {
    return least * std::pow(most / least, std::uniform_real_distribution<>()(random));
  };
  const double unit = between(1e-4, 1);
  World world{.fixed_seconds = unit,
              .sample_seconds = unit * between(1e-3, 0.1),
              .sync_seconds = unit * between(0.1, 10),
              .noise_scale = between(100, 3000),
              .jitter = troubles.jitter ? 0.2 : 0.03,
              .cold_slowness = troubles.cold_starts ? 1.5 : 1,
              .replicas = seed % 2 == 0 ? 1 : 2};
  if (troubles.chores) {
    world.chore_seconds = unit * between(1, 30);
    world.chore_period = static_cast<int>(between(2, 100));
    world.chore_between_steps = seed % 4 < 2;
  }
  if (troubles.bursts_of_data) {
    world.load_seconds = world.sample_seconds * between(0.5, 5);
    world.load_period = static_cast<int>(between(2, 17));
  }
  if (troubles.shards) {
    world.shard_seconds = world.sample_seconds * between(0.3, 3);
    world.shard_samples = static_cast<std::int64_t>(between(1000, 50'000));
  }
  Simulation job(world, seed);
  for (int spell = 0; spell < 30; ++spell) {
    if (troubles.drift) job.world.slowness = between(1, 1.8);
    if (troubles.stalls && spell % 5 == 0) job.stall(unit * between(10, 300));
    job.run(static_cast<int>(between(30, 250)));
    job.world.noise_scale *= 1.08;
  }
  return job.share_of_hindsight();
}

class Hindsight : public testing::TestWithParam<Troubles> {};

TEST_P(Hindsight, IsLittleFasterThanTheController) {
  std::array<double, 16> shares{};
  for (std::uint32_t seed = 0; seed < shares.size(); ++seed)
    shares[seed] = share_of_hindsight(GetParam(), seed);
  std::ranges::sort(shares);
  EXPECT_GT(shares[shares.size() / 2], 0.97);
  // Work that comes with samples is told from work that comes with steps only after many bursts.
  EXPECT_GT(shares.front(), GetParam().shards ? 0.8 : 0.85);
}

INSTANTIATE_TEST_SUITE_P(
    Workloads, Hindsight,
    testing::Values(
        Troubles{"steady"}, Troubles{.name = "jitter", .jitter = true},
        Troubles{.name = "drift", .drift = true}, Troubles{.name = "stalls", .stalls = true},
        Troubles{.name = "chores", .chores = true},
        Troubles{.name = "bursts_of_data", .bursts_of_data = true},
        Troubles{.name = "shards", .shards = true},
        Troubles{.name = "cold_starts", .cold_starts = true},
        Troubles{
            .name = "mixed", .drift = true, .stalls = true, .chores = true, .cold_starts = true}));

}  // namespace
}  // namespace limber::test
