// Jobs that are short of memory for a reason other than the batch, or have very many loaders.

#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <new>

#include "engine/job_core.hpp"
#include "runtime/fixture.hpp"

namespace limber::test {
namespace {

constexpr std::size_t kMiB = 1 << 20;

struct Blank {
  [[nodiscard]] static std::size_t size() { return 8; }
  static int fetch(std::span<const std::int64_t> /*indices*/) { return 0; }
};

void leave_address_space(std::size_t bytes) {
  std::size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  const rlim_t cap = pages * ::getpagesize() + bytes;
  const rlimit limit{cap, cap};
  ASSERT_EQ(::setrlimit(RLIMIT_AS, &limit), 0);
}

using LargeGradients = JobTest;

TEST_F(LargeGradients, AreRefusedOnEveryRankIfTheNodesRanksCannotAllHoldThem) {
  const Trainer trainer = [](Job& job) {
    leave_address_space((job.rank() == 1 ? 250 : 1000) * kMiB);
    EXPECT_THAT([&] { Gradients(job, 100 * kMiB / sizeof(float)); },
                testing::ThrowsMessage<UsageError>(
                    HasSubstr("need 300 MiB on the node of rank 1 (3 ranks x 100 MiB)")));
    EXPECT_THROW(Gradients(job, std::size_t{1} << 40), UsageError);
    EXPECT_EQ(Gradients(job, kMiB).size(), kMiB);
  };
  EXPECT_TRUE(launch(3, 0, trainer));
}

TEST_F(LargeGradients, NeedRoomForAnAccumulatorOnlyIfTheJobAccumulates) {
  const auto with_local_batch = [](std::int64_t cap) {
    return [cap](Job& job) {
      leave_address_space(800 * kMiB);
      Gradients gradients(job, 410 * kMiB / sizeof(float));
      Blank blank;
      DataLoader loader(job, "train", blank, {.batch_size = 8, .max_local_batch_size = cap});
      train_pass(loader, gradients);
    };
  };
  EXPECT_TRUE(launch(1, 2, with_local_batch(4)));
  EXPECT_THAT(output, HasSubstr("as much again to accumulate"));
  EXPECT_TRUE(launch(1, 0, with_local_batch(8)));
}

class Shortage : public JobTest {
 protected:
  // The ledger at batch 64.
  static LedgerOptions running_out(Place place, const std::function<bool(const Moment&)>& when) {
    return {.samples = 1024, .epochs = 1, .at = [=](const Moment& moment) {
              if (moment.place == place && when(moment)) throw std::bad_alloc();
            }};
  }

  void expect_no_cap() {
    ASSERT_TRUE(launch(1, 0, LedgerOptions{.samples = 1024, .epochs = 1}));
    EXPECT_THAT(output, Not(HasSubstr("keeps its local batch")));
  }
};

TEST_F(Shortage, InTheUpdateLeavesTheCapAlone) {
  ASSERT_TRUE(launch(1, 1, running_out(Place::kUpdate, [](const Moment&) { return true; })));
  expect_no_cap();
}

TEST_F(Shortage, AtEveryBatchSizeEndsWithTheCapRestored) {
  const LedgerOptions options = running_out(Place::kBackward, [](const Moment&) { return true; });
  for (int size = 64; size > 1; size /= 2) ASSERT_TRUE(launch(1, 75, options));
  ASSERT_TRUE(launch(1, 1, options));
  EXPECT_THAT(output, HasSubstr("even at a local batch of 1, so smaller micro-batches do not"));
  expect_no_cap();
}

TEST_F(Shortage, FromALeakIsSoonToldFromALargeBatch) {
  const LedgerOptions options =
      running_out(Place::kBackward, [](const Moment& moment) { return moment.job.steps() == 3; });
  for (const int status : {75, 75, 1}) ASSERT_TRUE(launch(1, status, options));
  EXPECT_THAT(output, HasSubstr("even at a local batch of 16"));
  expect_no_cap();
}

TEST_F(Shortage, ThatEachLoweringPutsOffGoesOnLoweringTheCap) {
  const LedgerOptions options = running_out(Place::kBackward, [](const Moment& moment) {
    const std::map<std::int64_t, std::int64_t> size_too_large_at = {{1, 64}, {3, 32}, {7, 16}};
    const auto found = size_too_large_at.find(moment.job.steps());
    return found != size_too_large_at.end() && moment.step->size() >= found->second;
  });
  for (const int status : {75, 75, 75, 0}) ASSERT_TRUE(launch(1, status, options));
  EXPECT_THAT(output, HasSubstr("keeps its local batch at most 8"));
  EXPECT_EQ(saved().loaders.begin()->second.memory_cap, 8);
}

using ManyLoaders = JobTest;

TEST_F(ManyLoaders, CostAPassNeitherAVisitNorATrialEach) {
  const Trainer trainer = [](Job& job) {
    Gradients gradients(job, 1);
    Blank blank;
    std::vector<std::unique_ptr<DataLoader<Blank>>> shards;
    shards.reserve(100);
    for (int shard = 0; shard < 100; ++shard) {
      shards.push_back(std::make_unique<DataLoader<Blank>>(job, fmt::format("shard{}", shard),
                                                           blank, LoaderOptions{.batch_size = 8}));
    }
    int visits = 0;
    for ([[maybe_unused]] const int epoch : job.epochs(1)) {
      for (const auto& shard : shards) {
        train_pass(*shard, gradients, [&](Step&) {
          core_of(job).participants.for_each_busy_loader([&](auto, auto&) { ++visits; });
        });
      }
    }
    EXPECT_EQ(visits, 100);
    EXPECT_FALSE(core_of(job).memory_guard.is_untried("another", 8));
    EXPECT_TRUE(core_of(job).memory_guard.is_untried("another", 9));
  };
  ASSERT_TRUE(launch(1, 0, trainer));
  EXPECT_THAT(read_file(directory() / "memory-trials.json"), Not(HasSubstr("shard99")));
}

}  // namespace
}  // namespace limber::test
