// Laps, and the comparison of sizes that were timed at different speeds.

#include "batch/paired_timings.hpp"

#include <gmock/gmock.h>

namespace limber::test {
namespace {

using testing::DoubleNear;
using testing::ElementsAre;
using testing::IsEmpty;
using testing::Key;

ProfileRow one_step(double seconds, double wait = 0) {
  return {.optim_count = 1, .optim_step_time = seconds, .data_wait_time = wait};
}

// The first lap of steps that `step` describes by their number, and how many it took.
template <class Step>
std::pair<Lap, std::int64_t> first_lap(Step step) {
  LapTimer timer;
  for (ProfileRow row;;) {
    row += step(row.optim_count);
    if (const std::optional<Lap> lap = timer.read(row)) return {*lap, row.optim_count};
  }
}

TEST(LapTimer, TakesSixteenStepsButMoreFastOnesAndFewerSlowOnes) {
  for (const auto& [seconds, steps] : {std::pair(0.1, 16), {1e-4, 112}, {2.0, 5}, {60.0, 4}}) {
    const auto [lap, taken] = first_lap([each = seconds](std::int64_t) { return one_step(each); });
    EXPECT_EQ(taken, steps) << seconds;
    EXPECT_NEAR(lap.pace / seconds, 1, 1e-9);
  }
}

TEST(LapTimer, LeavesOutStallsButNotBurstsOfWaitingForData) {
  const auto stalled = [](std::int64_t i) { return one_step(i < 4 ? 0.5 : 0.01); };
  EXPECT_NEAR(first_lap(stalled).first.pace, 0.01, 1e-9);
  const auto starved = [](std::int64_t i) {
    return i % 8 == 0 ? one_step(0.82, 0.8) : one_step(0.01);
  };
  EXPECT_NEAR(first_lap(starved).first.pace, 0.11, 1e-9);
}

TEST(LapTimer, CountsSlowStepsOnlyIfTheyRecur) {
  LapTimer timer;
  ProfileRow row;
  const auto lap_with = [&](double slow_step) {
    for (int step = 0; step < 15; ++step) timer.read(row += one_step(0.01));
    return timer.read(row += one_step(slow_step)).value_or(Lap()).mean;
  };
  EXPECT_NEAR(lap_with(0.026), 0.011, 1e-9);
  EXPECT_NEAR(lap_with(0.026), 0.011, 1e-9);
  EXPECT_NEAR(lap_with(0.17), 0.01, 1e-9);
  lap_with(0.17);
  EXPECT_NEAR(lap_with(0.17), 0.02, 1e-9);
}

class Pairing : public testing::Test {
 protected:
  void run(std::int64_t local_bsz, double seconds, int laps) {
    timings->observe(local_bsz);  // the first step at a size is not timed
    for (int step = 0; step < 16 * laps; ++step) {
      profile[{1, 2, local_bsz}] += one_step(seconds);
      timings->observe(local_bsz);
    }
  }

  [[nodiscard]] double ratio(std::int64_t larger, std::int64_t smaller) {
    const auto mean = [table = timings->steady()](std::int64_t local_bsz) {
      const ProfileRow& row = table.at({1, 2, local_bsz});
      return row.optim_step_time / static_cast<double>(row.optim_count);
    };
    return mean(larger) / mean(smaller);
  }

  void restart() { timings.emplace(profile, steadied_rows, Allocation{1, 2}); }

  ProfileTable profile;
  ProfileTable steadied_rows;
  std::optional<PairedTimings> timings{std::in_place, profile, steadied_rows, Allocation{1, 2}};
};

TEST_F(Pairing, CancelsChangesOfSpeedBetweenTheChangesOfSize) {
  run(16, 0.010, 20);
  run(16, 0.012, 1);
  run(32, 0.018, 4);
  run(32, 0.025, 20);
  run(64, 0.045, 1);
  EXPECT_NEAR(ratio(32, 16), 1.5, 1e-9);
  EXPECT_NEAR(ratio(64, 32), 1.8, 1e-9);
}

TEST_F(Pairing, OutvotesAChangeOfSpeedThatFellOnAChangeOfSize) {
  for (const double slowness : {1.0, 1.0, 1.8}) {
    run(16, 0.010, 4);
    run(32, 0.015 * slowness, 4);
  }
  EXPECT_NEAR(ratio(32, 16), 1.5, 0.03);
}

TEST_F(Pairing, DoubtsALargerSizeAfterOneShortVisitAndForgetsThatVisitAfterTheSecond) {
  run(16, 0.010, 5);
  run(32, 0.030, 1);
  run(16, 0.010, 3);
  EXPECT_THAT(timings->doubts(), ElementsAre(testing::Pair(32, DoubleNear(0.3, 1e-9))));
  run(32, 0.015, 1);
  EXPECT_NEAR(ratio(32, 16), 1.5, 0.03);
}

TEST_F(Pairing, DoubtsOtherSizesOnlyOnAnUnsteadyMachineAndEverMoreRarely) {
  run(16, 0.010, 40);
  run(32, 0.015, 40);
  EXPECT_THAT(timings->doubts(), IsEmpty());
  run(32, 0.020, 20);
  const double first_doubt = timings->doubts().at(16);
  run(16, 0.013, 1);
  run(32, 0.020, 45);
  EXPECT_THAT(timings->doubts(), IsEmpty());
  run(32, 0.020, 10);
  EXPECT_LT(timings->doubts().at(16), first_doubt);
}

TEST_F(Pairing, KeepsSavedRowsInProportionAndDoubtsThemAtAnotherSpeed) {
  run(16, 0.010, 4);
  run(32, 0.015, 1);
  const ProfileRow elsewhere = profile[{2, 4, 16}] = one_step(0.5);
  restart();
  run(16, 0.010, 4);
  EXPECT_THAT(timings->doubts(), IsEmpty());
  restart();
  run(16, 0.006, 40);
  EXPECT_NEAR(ratio(32, 16), 1.5, 1e-9);
  EXPECT_THAT(timings->doubts(), ElementsAre(Key(32)));
  run(24, 0.0072, 1);
  EXPECT_NEAR(ratio(32, 24), 1.25, 1e-9);
  EXPECT_EQ(timings->steady().at({2, 4, 16}), elsewhere);
}

TEST_F(Pairing, ForgetsThisAllocationsOtherRowsAfterALastingAndLargeChangeOfSpeed) {
  profile[{2, 4, 16}] = one_step(0.5);
  run(16, 0.010, 4);
  run(32, 0.015, 4);
  run(32, 0.050, 6);
  run(32, 0.015, 1);
  run(32, 0.050, 6);
  EXPECT_EQ(timings->steady().size(), 3);
  run(32, 0.050, 6);
  EXPECT_THAT(timings->steady(), ElementsAre(Key(ProfileKey{1, 2, 32}), Key(ProfileKey{2, 4, 16})));
}

}  // namespace
}  // namespace limber::test
