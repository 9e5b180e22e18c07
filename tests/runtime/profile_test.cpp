#include "limber/fit/fit.hpp"
#include "runtime/fixture.hpp"

namespace limber::test {
namespace {

const StepProfiler::TimePoint kZero;

StepProfiler::TimePoint at(int seconds) {
  return kZero + std::chrono::seconds(seconds);
}

TEST(Profiler, AStepThatIsNotCommittedLeavesNoTrace) {
  ProfileTable table;
  StepProfiler profiler(table, 1, 2);
  profiler.start(8, at(0));
  profiler.add_sync_time(5);
  EXPECT_TRUE(table.empty());

  profiler.start(4, at(10));
  profiler.commit(StepKind::kOptimizer, at(11));
  EXPECT_EQ(table,
            (ProfileTable{
                {{1, 2, 4}, {.optim_count = 1, .optim_step_time = 1, .optim_step_time_sqr = 1}}}));
  EXPECT_THROW(profiler.commit(StepKind::kOptimizer), UsageError);
}

TEST(Profiler, SyncTimesWithinAStepAddUp) {
  ProfileTable table;
  StepProfiler profiler(table, 1, 1);
  profiler.start(2);
  profiler.add_sync_time(1);
  profiler.add_sync_time(2);
  EXPECT_THROW(profiler.add_sync_time(-1), UsageError);
  profiler.commit(StepKind::kOptimizer);
  const ProfileRow row = table.at({1, 1, 2});
  EXPECT_EQ(row.optim_sync_time, 3);
  EXPECT_EQ(row.optim_count, 1);
  EXPECT_EQ(row.accum_count, 0);
  EXPECT_GT(row.optim_step_time, 0);
}

TEST(Profiler, KeepsAccumulationStepsApartUnderOneKey) {
  ProfileTable table;
  StepProfiler profiler(table, 1, 1);
  for (const StepKind kind :
       {StepKind::kAccumulation, StepKind::kAccumulation, StepKind::kOptimizer}) {
    profiler.start(2, at(0));
    profiler.commit(kind, at(kind == StepKind::kOptimizer ? 3 : 2));
  }
  ASSERT_EQ(table.size(), 1);
  const ProfileRow row = table.at({1, 1, 2});
  EXPECT_EQ(row.accum_count, 2);
  EXPECT_EQ(row.accum_step_time, 4);
  EXPECT_EQ(row.optim_count, 1);
  EXPECT_EQ(row.optim_step_time, 3);
}

using Profile = JobTest;

TEST_F(Profile, ARowOfAccumulationStepsOnlyIsKeptAndFitted) {
  ASSERT_TRUE(launch(1, 0, [](Job& job) {
    for (const int epoch : job.epochs(2)) {
      job.profiler().start(epoch == 0 ? 2 : 4, at(0));
      job.profiler().commit(epoch == 0 ? StepKind::kOptimizer : StepKind::kAccumulation,
                            at(2 + epoch));
    }
  }));
  const ProfileTable table = saved().profile;
  EXPECT_EQ(table.at({1, 1, 4}).accum_count, 1);
  EXPECT_EQ(table.at({1, 1, 4}).optim_count, 0);
  const ThroughputModel model = fit_model(table).model;
  EXPECT_NEAR(model.optim_step_time({}, 2), 2, 0.3);
  EXPECT_NEAR(model.accum_step_time({}, 4), 3, 0.45);
}

TEST_F(Profile, RowsSurviveRestartsOnAnyNumberOfReplicas) {
  // Ten whole steps and a short one an epoch, in two micro-batches on four replicas.
  LedgerOptions options{
      .samples = 170, .epochs = 1, .loader = {.batch_size = 16, .max_local_batch_size = 2}};
  ProfileTable before;
  for (const int replicas : {2, 1, 4, 2}) {
    ASSERT_TRUE(launch(replicas, 0, options));
    ++options.epochs;
    ProfileTable after = saved().profile;
    const ProfileKey key{1, replicas, 2};
    // The first step of the launch and the short one are left out.
    EXPECT_EQ(after[key].optim_count, before[key].optim_count + 9);
    EXPECT_EQ(after[key].accum_count, before[key].accum_count + 9 * (8 / replicas - 1));
    EXPECT_GT(after[key].optim_sync_time, before[key].optim_sync_time);
    EXPECT_LT(after[key].optim_sync_time, after[key].optim_step_time);
    before[key] = after[key];
    EXPECT_EQ(after, before);
  }
  EXPECT_EQ(before.size(), 3);
}

TEST_F(Profile, ComesWithTheSizeOfWhatAStepReduces) {
  ASSERT_TRUE(launch(1, 0, [](Job& job) {
    const Indices data{8};
    DataLoader train(job, "train", data, {.batch_size = 4, .max_local_batch_size = 2});
    Gradients gradients(job, 1000);
    const Gradients unused(job, 50);
    train_pass(train, gradients);
  }));
  EXPECT_EQ(saved().gradient_bytes, 4000);
}

TEST_F(Profile, LeavesOutPaddedStepsAndThoseThatEvaluate) {
  ASSERT_TRUE(launch(3, 0, LedgerOptions{.samples = 20, .loader = {.batch_size = 2}}));
  EXPECT_TRUE(saved().profile.empty());

  start_another_job();
  ASSERT_TRUE(launch(1, 0, [](Job& job) {
    const Indices data{10};
    DataLoader train(job, "train", data, {.batch_size = 1});
    EvalLoader test(job, "test", data, {.local_batch_size = 10});
    Gradients gradients(job, 1);
    train_pass(train, gradients, [&](Step& step) {
      if (step.number() <= 6) return;
      for (auto& batch : test) batch.add("n", 1);
    });
  }));
  EXPECT_EQ(saved().profile.at({1, 1, 1}).optim_count, 5);
}

}  // namespace
}  // namespace limber::test
