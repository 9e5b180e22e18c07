#include <gmock/gmock.h>
#include <hwy/targets.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cmath>
#include <limits>
#include <map>
#include <random>

#include "collective/on_ranks.hpp"
#include "host/portable_math.hpp"
#include "host/transfer_plan.hpp"
#include "host/weighted_sum.hpp"
#include "limber/collective/internal/reducer.hpp"
#include "support/cluster.hpp"

namespace {

int wmem_max = std::numeric_limits<int>::max();

}  // namespace

// Stands in for net.core.wmem_max, which is the whole machine's.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" int setsockopt(int socket, int level, int name, const void* value,
                          socklen_t size) noexcept {
  if (level == SOL_SOCKET && name == SO_SNDBUF && *static_cast<const int*>(value) > wmem_max)
    value = &wmem_max;
  return static_cast<int>(::syscall(SYS_setsockopt, socket, level, name, value, size));
}

namespace limber::test {
namespace {

using testing::Each;
using testing::ElementsAre;

std::vector<float> random_values(std::size_t size, std::uint32_t seed) {
  std::minstd_rand random(1000 * seed + 99);
  std::vector<float> values(size);
  for (float& value : values) value = static_cast<float>(random() >> 7) * 0x1p-22F - 1.5F;
  return values;
}

class Collectives : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, Collectives, testing::Values(1, 2, 5));

TEST_P(Collectives, CarryTypedValues) {
  EXPECT_TRUE(on_ranks(GetParam(), [](ControlPlane& plane) {
    Group& group = plane.group();
    const int rank = group.rank();
    const int size = group.size();
    EXPECT_EQ(group.num_nodes(), 1);
    EXPECT_EQ(group.local_rank(), rank);
    EXPECT_EQ(group.allreduce(rank + 1), size * (size + 1) / 2);
    EXPECT_TRUE(group.allreduce(rank == size - 1, std::logical_or<>()));
    EXPECT_EQ(group.allreduce(0.5 * rank, [](double a, double b) { return std::max(a, b); }),
              0.5 * (size - 1));
    EXPECT_THAT(group.allreduce(std::vector<int>{1, 2}), ElementsAre(size, 2 * size));
    EXPECT_EQ(group.broadcast(std::to_string(rank), size - 1), std::to_string(size - 1));
    EXPECT_EQ(group.broadcast(std::string(rank, 'x')), "");
  }));
}

TEST(Broadcast, HasNoSizeLimitUnlikeAllreduce) {
  EXPECT_TRUE(on_ranks(3, [](ControlPlane& plane) {
    Group& group = plane.group();
    for (const std::size_t size : {std::size_t{1} << 20, (std::size_t{9} << 20) + 1}) {
      std::string sent;
      while (sent.size() < size) sent += std::to_string(sent.size());  // no two pieces alike
      sent.resize(size);
      EXPECT_TRUE(group.broadcast(group.rank() == 1 ? sent : "", 1) == sent);
    }
    EXPECT_THROW((void)group.allreduce(std::vector<char>(9 << 20)), UsageError);
  }));
}

TEST(Allgather, GivesEveryRanksValueInOrderWhateverTheirLengths) {
  for (const int size : {1, 5}) {
    EXPECT_TRUE(on_ranks(size, [size](ControlPlane& plane) {
      // Ranks 2 and 3 fit a frame each but not together, and rank 4 fits none.
      const auto value_of = [](int rank) {
        return std::vector<int>(rank < 2 ? rank : rank * 600'000, rank);
      };
      const std::vector<double> halves = plane.group().allgather(plane.rank() / 2.0);
      const auto lists = plane.group().allgather(value_of(plane.rank()));
      EXPECT_EQ(std::ssize(lists), size);
      for (int rank = 0; rank < size; ++rank) {
        EXPECT_EQ(halves.at(rank), rank / 2.0);
        EXPECT_TRUE(lists.at(rank) == value_of(rank)) << rank;
      }
    }));
  }
}

TEST(AsyncAllreduce, ReturnsBeforeThePeersJoinAndCompletesInAnyOrder) {
  const Scratch flags;
  EXPECT_TRUE(on_ranks(2, [&](ControlPlane& plane) {
    if (plane.rank() == 1) {
      EXPECT_TRUE(eventually([&] { return exists(flags / "started"); }));
    }
    const Future<int> first = plane.group().allreduce_async(1);
    const Future<int> second = plane.group().allreduce_async(10);
    if (plane.rank() == 0) {
      EXPECT_FALSE(first.ready());
      write_file(flags / "started", "");
    }
    EXPECT_EQ(second.get(), 20);
    EXPECT_TRUE(first.ready());
    EXPECT_EQ(first.get(), 2);
  }));
}

TEST(Barrier, HoldsEveryRankUntilTheLastArrives) {
  const Scratch flags;
  EXPECT_TRUE(on_ranks(4, [&](ControlPlane& plane) {
    for (int round = 0; round < 20; ++round) {
      write_file(flags / fmt::format("{}-{}", round, plane.rank()), "");
      plane.group().barrier();
      for (int rank = 0; rank < 4; ++rank)
        EXPECT_TRUE(exists(flags / fmt::format("{}-{}", round, rank)));
    }
  }));
}

TEST(WeightedSum, MatchesDoublePrecisionOnEveryInstructionSet) {
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    for (const std::size_t size : {1, 31, 64, 4099, 9000}) {
      for (const auto& [term_count, target_count] :
           {std::pair(1, 0), {1, 1}, {2, 1}, {2, 2}, {3, 3}}) {
        std::vector<std::vector<float>> buffers;
        std::vector<Term> terms;
        std::vector<float*> targets;
        std::vector<double> expected(size);
        Norms norms;
        for (int i = 0; i < term_count; ++i) {
          std::vector<float>& values = buffers.emplace_back(random_values(size + 1, i));
          const float coefficient = 1 / static_cast<float>(i + 1);
          terms.push_back({values.data(), coefficient});
          if (i < target_count) targets.push_back(values.data());
          for (std::size_t at = 0; at < size; ++at) {
            expected[at] += coefficient * values[at + 1];
            norms.terms += coefficient * std::pow(values[at + 1], 2);
          }
        }
        for (const double value : expected) norms.result += value * value;
        const float outside = buffers[0][0];

        const Norms actual = weighted_sum(terms, targets, 1, size + 1);
        EXPECT_NEAR(actual.terms / norms.terms, 1, 1e-5) << hwy::TargetName(target);
        EXPECT_NEAR(actual.result / norms.result, 1, 1e-5) << hwy::TargetName(target);
        EXPECT_EQ(buffers[0][0], outside);
        for (const float* result : targets) {
          for (std::size_t at = 0; at < size; ++at) ASSERT_NEAR(result[at + 1], expected[at], 1e-5);
        }
      }
    }
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(PortableMath, GivesTheSameBitsOnEveryInstructionSet) {
  const std::vector<float> left = random_values(4099, 1);
  const std::vector<float> right = random_values(4099, 2);
  const std::vector<float> factors(left.size(), 0.3F);
  std::vector<float> expected = left;
  const BlendNorms blended = blend(expected, 0.3F, right.data(), 0.7F, factors.data());
  EXPECT_NEAR(blended.result / exact_norm(expected), 0.3, 1e-6);
  const std::pair norms(exact_norm(left), exact_norm(left, factors.data()));
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    hwy::SetSupportedTargetsForTest(target);
    std::vector<float> swapped = right;
    const BlendNorms again = blend(swapped, 0.7F, left.data(), 0.3F, factors.data());
    EXPECT_EQ(again.result, blended.result);
    EXPECT_EQ(again.distance, blended.distance);
    EXPECT_TRUE(swapped == expected) << hwy::TargetName(target);
    EXPECT_EQ(std::pair(exact_norm(left), exact_norm(left, factors.data())), norms);
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST(Bfloat16, RoundsToTheNearestEvenAndKeepsWhatIsNotFinite) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  std::vector<float> values{257,
                            259,
                            -257.01F,
                            0x1p-120F,
                            -kInfinity,
                            std::numeric_limits<float>::max(),
                            std::bit_cast<float>(~std::uint32_t{0})};
  std::vector<std::uint16_t> packed(values.size());
  pack_bfloat16(values, packed.data());
  unpack_bfloat16(packed.data(), values);
  EXPECT_THAT(values,
              ElementsAre(256, 260, -258, 0x1p-120F, -kInfinity, kInfinity, testing::IsNan()));
}

// Plays the plans on links that hold one message each.
testing::AssertionResult completes(const std::vector<TransferPlan>& plans) {
  std::vector<std::size_t> sent(plans.size());
  std::vector<std::size_t> received(plans.size());
  std::map<std::pair<int, int>, TransferPlan::Transfer> links;
  for (bool moved = true; std::exchange(moved, false);) {
    for (int node = 0; node < std::ssize(plans); ++node) {
      if (sent[node] < plans[node].sends.size()) {
        const auto& next = plans[node].sends[sent[node]];
        if (next.after <= received[node] && links.try_emplace({node, next.peer}, next).second) {
          ++sent[node];
          moved = true;
        }
      }
      if (received[node] == plans[node].receives.size()) continue;
      const auto& next = plans[node].receives[received[node]];
      const auto message = links.find({next.peer, node});
      if (next.after > sent[node] || message == links.end()) continue;
      if (message->second.block != next.block || message->second.is_mean != next.is_mean)
        return testing::AssertionFailure() << "node " << node << " got another message";
      links.erase(message);
      ++received[node];
      moved = true;
    }
  }
  for (std::size_t node = 0; node < plans.size(); ++node) {
    if (sent[node] < plans[node].sends.size() || received[node] < plans[node].receives.size())
      return testing::AssertionFailure() << "node " << node << " is stuck";
  }
  return testing::AssertionSuccess();
}

TEST(TransferPlans, CoverTheRangeAndNeverWaitForEachOther) {
  std::mt19937 random(7);
  for (int trial = 0; trial < 100; ++trial) {
    const int nodes = 2 + trial % 11;
    const std::size_t end = 32 + random() % (std::size_t{8} << trial % 20);
    const std::size_t max_block =
        trial % 3 == 0 ? 700 + random() % 9000 : TransferPlan::kMaxBlockFloats;
    std::vector<TransferPlan> plans(nodes);
    for (int node = 0; node < nodes; ++node)
      plans[node] = TransferPlan(node, nodes, 32, end, max_block);
    EXPECT_TRUE(completes(plans)) << nodes << " nodes, to " << end;
    std::size_t covered = 32;
    for (const auto& [begin, size] : plans[0].blocks) {
      EXPECT_EQ(std::exchange(covered, begin + size), begin);
      EXPECT_LE(size, max_block);
    }
    EXPECT_EQ(covered, end);
  }
}

struct Plane {
  int ranks;
  bool shared_memory;
  int last_wmem_max = 212'992;  // the last rank's; this is Linux's default

  friend std::ostream& operator<<(std::ostream& out, const Plane& plane) {
    return out << plane.ranks << (plane.shared_memory ? "SharingMemory" : "OverTcp")
               << (plane.last_wmem_max < 100'000 ? "WithLittleRoom" : "");
  }
};

class Reductions : public testing::TestWithParam<Plane> {
 protected:
  static testing::AssertionResult with_reducer(
      const std::function<void(ControlPlane&, Reducer&)>& body) {
    return on_ranks(GetParam().ranks, [&](ControlPlane& plane) {
      if (plane.rank() + 1 == plane.size()) wmem_max = GetParam().last_wmem_max;
      Reducer reducer(plane, GetParam().shared_memory, {});
      body(plane, reducer);
    });
  }
};
INSTANTIATE_TEST_SUITE_P(Planes, Reductions,
                         testing::Values(Plane{1, true}, Plane{2, true}, Plane{5, true},
                                         Plane{2, false}, Plane{3, false}, Plane{5, false},
                                         Plane{2, false, 16'384}, Plane{3, false, 40'000}));

TEST_P(Reductions, GiveTheWeightedMeanAndItsScatter) {
  EXPECT_TRUE(with_reducer([](ControlPlane& plane, Reducer& reducer) {
    for (const std::size_t size : {1, 33, 9000, 100'001}) {
      const auto buffer = reducer.allocate(size);
      for (const int micro_batches : {1, size < 10'000 ? 3 : 1, 1}) {
        const int parts = micro_batches * plane.size();
        double weight = 0;
        double weighted_sqr = 0;
        std::vector<double> sum(size);
        for (int part = 0; part < parts; ++part) {
          const std::vector<float> values = random_values(size, part);
          weight += part + 1.5;
          weighted_sqr += (part + 1.5) * exact_norm(values);
          for (std::size_t at = 0; at < size; ++at) sum[at] += (part + 1.5) * values[at];
        }

        Reduction result;
        for (int part = plane.rank(); part < parts; part += plane.size()) {
          std::ranges::copy(random_values(size, part), buffer->values().begin());
          if (part + plane.size() < parts) {
            buffer->accumulate(part + 1.5);
          } else {
            result = buffer->reduce(part + 1.5, micro_batches == 3 && part == parts - 1);
          }
        }

        double mean_sqr = 0;
        for (std::size_t at = 0; at < size; ++at) {
          ASSERT_NEAR(buffer->values()[at], sum[at] / weight, 1e-5);
          mean_sqr += std::pow(sum[at] / weight, 2);
        }
        EXPECT_EQ(result.weight, weight);
        EXPECT_EQ(result.parts, parts);
        EXPECT_EQ(result.flagged, micro_batches == 3);
        EXPECT_NEAR(result.mean_sqr / mean_sqr, 1, 1e-4);
        EXPECT_NEAR(result.scatter, weighted_sqr - weight * mean_sqr, 1e-5 * weighted_sqr);
        const std::vector<float> mean(buffer->values().begin(), buffer->values().end());
        EXPECT_EQ(plane.group().broadcast(mean), mean);
        EXPECT_EQ(plane.group().broadcast(result.mean_sqr), result.mean_sqr);
        EXPECT_EQ(plane.group().broadcast(result.scatter), result.scatter);
      }
    }
  }));
}

TEST_P(Reductions, WeighEachElementsNormByItsOwnFactor) {
  EXPECT_TRUE(with_reducer([](ControlPlane& plane, Reducer& reducer) {
    constexpr std::size_t kSize = 100'000;
    const auto buffer = reducer.allocate(kSize);
    std::vector<float> factors(kSize);
    std::fill_n(factors.rbegin(), 1000, 3.0F);
    buffer->weigh_norms(factors);
    std::ranges::fill(buffer->values(), static_cast<float>(2 * plane.rank() + 1));
    const Reduction result = buffer->reduce(1, false);
    const double ranks = plane.size();
    EXPECT_NEAR(result.mean_sqr, 3000 * ranks * ranks, 1);
    EXPECT_NEAR(result.scatter, 1000 * ranks * (ranks * ranks - 1), 1);
  }));
}

TEST_P(Reductions, GetThroughMoreThanTheSocketsHold) {
  EXPECT_TRUE(with_reducer([](ControlPlane& plane, Reducer& reducer) {
    const auto buffer = reducer.allocate(4 << 20);
    std::ranges::fill(buffer->values(), static_cast<float>(2 * plane.rank() + 1));
    buffer->reduce(1, false);
    const auto [least, most] = std::ranges::minmax(buffer->values());
    EXPECT_NEAR(least, plane.size(), 1e-5);
    EXPECT_NEAR(most, plane.size(), 1e-5);
  }));
}

TEST_P(Reductions, SkipWhatHasNoWeightAndReportWhatIsNotFinite) {
  EXPECT_TRUE(with_reducer([](ControlPlane& plane, Reducer& reducer) {
    constexpr float kNan = std::numeric_limits<float>::quiet_NaN();
    const auto buffer = reducer.allocate(100'000);
    const bool last = plane.rank() == plane.size() - 1;

    std::ranges::fill(buffer->values(), last ? 2 : kNan);
    buffer->accumulate(last ? 1 : 0);
    std::ranges::fill(buffer->values(), kNan);
    EXPECT_EQ(buffer->reduce(0, false).mean_sqr, 400'000);
    EXPECT_THAT(buffer->values(), Each(2));

    EXPECT_EQ(buffer->reduce(0, false).weight, 0);

    std::ranges::fill(buffer->values(), 1e25F);  // finite, though its square is not
    EXPECT_TRUE(std::isfinite(buffer->reduce(1, false).mean_sqr));

    for (const float bad : {kNan, std::numeric_limits<float>::infinity()}) {
      buffer->zero();
      if (last) buffer->values().back() = bad;
      EXPECT_FALSE(std::isfinite(buffer->reduce(1, false).mean_sqr));
    }
  }));
}

}  // namespace
}  // namespace limber::test
