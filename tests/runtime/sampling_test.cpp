#include <sys/resource.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "common/sampler.hpp"
#include "engine/batch_fetcher.hpp"
#include "runtime/fixture.hpp"

namespace limber::test {
namespace {

// Pearson's statistic against equal counts, in standard deviations from its mean.
double surprise(const std::map<std::int64_t, int>& counts, std::int64_t cells, int draws) {
  const double expected = draws / static_cast<double>(cells);
  double statistic = static_cast<double>(cells - std::ssize(counts)) * expected;
  for (const auto& [cell, count] : counts) statistic += std::pow(count - expected, 2) / expected;
  const auto freedom = static_cast<double>(cells - 1);
  return std::abs(statistic - freedom) / std::sqrt(2 * freedom);
}

std::int64_t index_at(const Permutation& order, std::int64_t position) {
  order.apply({&position, 1});
  return position;
}

TEST(Shuffle, IsAPermutationAtEverySize) {
  for (const std::int64_t size : {1, 2, 3, 100, 4096, 4097, 8192, 8193, 60000}) {
    const Permutation order(size, size);
    std::vector<std::int64_t> indices(size);
    std::iota(indices.begin(), indices.end(), 0);
    order.apply(indices);
    std::vector<bool> seen(size);
    for (std::int64_t position = 0; position < size; ++position) {
      ASSERT_EQ(indices[position], index_at(order, position)) << "it depends on the batch";
      seen.at(indices[position]) = true;
    }
    EXPECT_EQ(std::ranges::count(seen, true), size);
  }
}

TEST(Shuffle, MakesEveryOrderOfASmallDatasetEquallyLikely) {
  for (const auto& [size, orders] : {std::pair(2, 2), {3, 6}, {4, 24}, {5, 120}}) {
    constexpr int kDraws = 12000;
    std::map<std::int64_t, int> counts;
    for (int epoch = 0; epoch < kDraws; ++epoch) {
      const Permutation order(size, derive_seed(0, epoch));
      std::int64_t code = 0;
      for (int position = 0; position < size; ++position)
        code = code * size + index_at(order, position);
      ++counts[code];
    }
    EXPECT_LT(surprise(counts, orders, kDraws), 4) << size;
  }
}

TEST(Shuffle, PlacesNeighboursIndependentlyInALargeDataset) {
  constexpr int kDraws = 20000;
  for (const std::int64_t size : {4160, 1'000'000'000}) {
    std::map<std::int64_t, int> coarse;
    std::map<std::int64_t, int> fine;
    for (int epoch = 0; epoch < kDraws; ++epoch) {
      const Permutation order(size, derive_seed(0, epoch));
      ++coarse[index_at(order, 0) * 16 / size * 16 + index_at(order, 1) * 16 / size];
      ++fine[index_at(order, 64) % 16 * 16 + index_at(order, 128) % 16];
    }
    EXPECT_LT(surprise(coarse, 256, kDraws), 4) << size;
    EXPECT_LT(surprise(fine, 256, kDraws), 4) << size;
  }
}

// A job stopped in the middle of a pass by one release is resumed by the next.
TEST(Shuffle, NeverChanges) {
  const std::uint64_t key = derive_seed(derive_seed(7, "train"), 3);
  const Permutation small(1003, key);
  const Permutation large(60000, key);
  EXPECT_THAT((std::array{index_at(small, 0), index_at(small, 1002), index_at(large, 0),
                          index_at(large, 59999)}),
              ElementsAre(272, 788, 11290, 39879));
}

using Loader = JobTest;

TEST_F(Loader, ABillionSamplesNeedNoMemory) {
  EXPECT_TRUE(launch(2, 0, [](Job& job) {
    const auto peak_kib = [] {
      rusage usage{};
      ::getrusage(RUSAGE_SELF, &usage);
      return usage.ru_maxrss;
    };
    const auto before = peak_kib();
    const Indices data{1'000'000'000};
    DataLoader train(job, "train", data, {.batch_size = 64});
    std::int64_t largest = 0;
    for (auto& step : train) {
      largest = std::ranges::max(step.indices());
      break;
    }
    EXPECT_GT(largest, 100'000'000);
    EXPECT_LT(peak_kib() - before, 30'000);  // one bit a sample would be 122,000
  }));
}

TEST_F(Loader, SplitsTheGlobalBatchExactlyAndPadsRatherThanYieldNothing) {
  EXPECT_TRUE(launch(3, 0, [](Job& job) {
    const Indices data{66};
    DataLoader train(job, "train", data, {.batch_size = 64, .shuffle = false});
    Gradients gradients(job, 1);
    std::vector<std::array<std::int64_t, 3>> seen;
    train_pass(train, gradients, [&](Step& step) {
      seen.push_back({step.offset(), step.size(), step.is_padding() ? 1 : 0});
    });
    const std::vector<decltype(seen)> expected = {
        {{0, 22, 0}, {0, 1, 0}}, {{22, 21, 0}, {1, 1, 0}}, {{43, 21, 0}, {0, 1, 1}}};
    EXPECT_EQ(seen, expected[job.rank()]);
  }));
}

TEST_F(Loader, SampleSeedsFollowTheSampleAndTheEpochButNotTheSplit) {
  std::vector<std::string> sums;
  for (const int replicas : {1, 3}) {
    start_another_job();
    ASSERT_TRUE(launch(replicas, 0, [](Job& job) {
      const Indices data{60};
      DataLoader train(job, "train", data,
                       {.batch_size = 4 * job.replicas(), .max_local_batch_size = 2});
      Gradients gradients(job, 1);
      std::set<std::uint64_t> step_seeds;
      for ([[maybe_unused]] const int epoch : job.epochs(2)) {
        std::uint64_t sum = 0;
        for (auto& step : train) {
          for (std::int64_t i = 0; i < step.size(); ++i)
            sum += step.batch().seeds[i] * (step.indices()[i] + 1);
          EXPECT_TRUE(step_seeds.insert(step.seed()).second);
          EXPECT_EQ(job.group().broadcast(step.seed()) == step.seed(), job.rank() == 0);
          EXPECT_EQ(step.reduce(gradients), step.is_last());
        }
        job.log("sum {}", job.group().allreduce(sum));
      }
    }));
    for (const std::string& sum : printed_after("sum ")) sums.push_back(sum);
  }
  EXPECT_THAT(sums, ElementsAre(Not(sums[1]), Not(sums[0]), sums[0], sums[1]));
}

struct Flawed {
  [[nodiscard]] static std::int64_t size() { return 100; }
  [[nodiscard]] std::int64_t fetch(std::span<const std::int64_t> indices) {
    ++fetches;
    if (indices.size() == 10 && indices[0] == 30) throw std::runtime_error("bad sample 30");
    return indices[0];
  }
  std::atomic<int> fetches = 0;
};

TEST_F(Loader, AFetchsExceptionReachesTheLoopAtItsOwnBatch) {
  for (const int threads : {0, 3}) {
    start_another_job();
    EXPECT_TRUE(launch(1, 1, [threads](Job& job) {
      Flawed data;
      DataLoader train(job, "train", data,
                       {.batch_size = 10, .shuffle = false, .prefetch_threads = threads});
      Gradients gradients(job, 1);
      train_pass(train, gradients, [&](Step& step) { job.log("did step {}", step.number()); });
    }));
    EXPECT_THAT(printed_after("did step "), ElementsAre("1", "2", "3"));
    EXPECT_THAT(output, HasSubstr("bad sample 30"));
  }
}

TEST(Prefetch, RunsAheadAndDiscardsStaleBatchesWithTheirExceptions) {
  Flawed data;
  detail::TraceSwitch never_on;
  BatchFetcher fetcher(detail::AnyDataset(data), 1, never_on);
  const auto fetched = [&] {
    return detail::BatchSlotOf<Flawed>::batch_in(*fetcher.fetched().slot);
  };
  fetcher.follow({.first_size = Flawed::size()});
  fetcher.take(std::array<BatchFetcher::Ticket, 3>{{{10, 10, 0}, {20, 10, 1}, {30, 10, 2}}});
  EXPECT_EQ(fetched(), 10);
  ASSERT_TRUE(eventually([&] { return data.fetches == 3; }));

  fetcher.take(std::array<BatchFetcher::Ticket, 2>{{{20, 10, 1}, {30, 20, 2}}});
  EXPECT_EQ(fetched(), 20);
  fetcher.take(std::array<BatchFetcher::Ticket, 1>{{{30, 20, 2}}});
  EXPECT_EQ(fetched(), 30);
  EXPECT_EQ(fetcher.fetched().request.indices.size(), 20);
  EXPECT_EQ(data.fetches, 4);
}

}  // namespace
}  // namespace limber::test
