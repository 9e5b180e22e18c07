// The adaptive batch and the memory cap, in real jobs.

#include <csignal>
#include <new>
#include <numeric>
#include <thread>

#include "runtime/fixture.hpp"

namespace limber::test {
namespace {

// A step's cost that no batch size changes, which makes the largest batch the best.
void pay_fixed_cost() {
  std::this_thread::sleep_for(std::chrono::milliseconds(1));
}

using Adaptation = JobTest;

TEST_F(Adaptation, SwitchesAllRanksAndTheirPrefetchersAtOneStepInTheMiddleOfAnEpoch) {
  LedgerOptions options{.samples = 4000,
                        .epochs = 1000,
                        .loader = {.batch_size = 6, .max_batch_size = 24, .prefetch_threads = 2}};
  options.at = [last = std::int64_t{6}](const Moment& moment) mutable {
    Job& job = moment.job;
    if (moment.place == Place::kEpochEnd && last == 24) job.finish("adapted");
    if (moment.place != Place::kBackward) return;
    pay_fixed_cost();
    // Pure noise, so that larger batches lose no efficiency.
    moment.gradient[moment.step->seed() % 37] += moment.step->seed() / 37 % 2 == 0 ? 1e3F : -1e3F;
    const std::int64_t size = moment.step->batch_size();
    EXPECT_EQ(job.group().broadcast(size), size);
    if (size > last) job.log("grew to {} at sample {}", last = size, job.samples());
  };
  ASSERT_TRUE(launch(3, 0, options));
  EXPECT_THAT(printed_after("grew to "), testing::Contains(testing::StartsWith("24 at")));
  EXPECT_THAT(printed_after("grew to ").at(0), Not(testing::EndsWith("000")));
  EXPECT_THAT(output, HasSubstr("batch size of \"train\" 6 -> 12"));
  EXPECT_THAT(output, HasSubstr("predicted gain"));
}

TEST_F(Adaptation, BeginsAtTwoSamplesSoThatALoneReplicaCanMeasureNoise) {
  ASSERT_TRUE(launch(1, 0, {.samples = 200, .loader = {.batch_size = 1, .max_batch_size = 8}}));
  EXPECT_GT(saved().loaders.begin()->second.noise.observations, 0);
}

// Yields 0, 1, 2 … and does not say beforehand when it will end.
std::vector<std::int64_t> read_stream(std::int64_t cursor, std::int64_t count, std::int64_t end) {
  std::vector<std::int64_t> records(std::clamp<std::int64_t>(end - cursor, 0, count));
  std::iota(records.begin(), records.end(), cursor);
  return records;
}

void train_on_stream(Job& job, std::int64_t end) {
  std::int64_t cursor = 0;
  std::int64_t sum = 0;  // of every record's last digit, as the gradients deliver it
  const auto saved_cursor = job.track("cursor", cursor);
  const auto saved_sum = job.track("sum", sum);
  StepDriver driver(job, "stream", {.batch_size = 6, .max_batch_size = 48});
  Gradients gradients(job, 40);

  while (const auto wanted = driver.begin_step()) {
    const std::vector<std::int64_t> records = read_stream(cursor, *wanted, end);
    if (records.empty()) break;
    for (auto& step : driver.micro_batches(std::ssize(records))) {
      pay_fixed_cost();
      for (const std::int64_t record : std::span(records).subspan(step.offset(), step.size())) {
        gradients.span()[0] += static_cast<float>(record % 10) / static_cast<float>(step.size());
      }
      gradients.span()[1 + step.seed() % 39] = step.seed() / 39 % 2 == 0 ? 1e3F : -1e3F;
      if (step.reduce(gradients))
        sum += std::lround(gradients.span()[0] * static_cast<float>(records.size()));
    }
    cursor += std::ssize(records);
    if (!job.resumed() && driver.batch_size() == 48 && job.rank() == 1) std::raise(SIGTERM);
  }
  driver.end_pass();
  EXPECT_EQ(cursor, end);
  EXPECT_EQ(sum, end / 10 * 45);
}

TEST_F(Adaptation, ACustomLoaderOverAStreamIsProfiledAdaptsStopsAndResumes) {
  ASSERT_TRUE(launch(2, 143, [](Job& job) { train_on_stream(job, 1'000'000'000); }));
  const JobRecord stopped = saved();
  EXPECT_EQ(stopped.loaders.at("stream").batch_size, 48);
  EXPECT_GT(stopped.profile.at({1, 2, 3}).optim_count, 0);

  const std::int64_t end = stopped.samples / 10 * 10 + 1010;
  for (int launches = 0; launches < 2; ++launches) {
    ASSERT_TRUE(launch(3, 0, [end](Job& job) { train_on_stream(job, end); }));
    EXPECT_EQ(saved().samples, end);
  }
  EXPECT_EQ(saved().profile.rbegin()->first.num_replicas, 3);
}

class Memory : public JobTest {
 protected:
  // The ledger at batch 64, calling `die` on the last rank in any micro-batch above 20.
  static LedgerOptions limited(int epochs, const std::function<void()>& die) {
    return {
        .samples = 256, .epochs = epochs, .at = [die](const Moment& moment) {
          if (moment.place != Place::kBackward || moment.job.rank() != moment.job.replicas() - 1)
            return;
          if (moment.step->size() > 20) die();
        }};
  }
};

TEST_F(Memory, RunningOutAtALargerLocalBatchLowersTheCapAndAccumulates) {
  const std::vector<std::function<void()>> errors = {
      [] { throw std::bad_alloc(); }, [] { throw std::runtime_error("CUDA Out Of Memory"); }};
  for (const auto& die : errors) {
    start_another_job();
    ASSERT_TRUE(launch(4, 0, limited(1, die)));
    ASSERT_TRUE(launch(2, 75, limited(2, die)));
    EXPECT_THAT(output, HasSubstr("ran out of memory at a local batch of 32"));
    ASSERT_TRUE(launch(2, 0, limited(2, die)));
    EXPECT_THAT(output, HasSubstr(R"("applied": 512, "batch_size": 64)"));
    EXPECT_GT(saved().profile.at({1, 2, 16}).accum_count, 0);
  }
}

TEST_F(Memory, BeingKilledAgainAtASizeNeverCompletedLowersTheCap) {
  const LedgerOptions options = limited(1, [] { std::raise(SIGKILL); });
  for (int launches = 0; launches < 4; ++launches) ASSERT_TRUE(launch(1, -SIGKILL, options));
  ASSERT_TRUE(launch(1, 0, options));
  EXPECT_THAT(output, HasSubstr("micro-batches of at most 16"));
}

TEST_F(Memory, AKillThatTheKernelCountedLowersTheCapAtOnce) {
  const LedgerOptions options = limited(1, [] { std::raise(SIGKILL); });
  Cluster cluster(2, directory(),
                  [&](int) { return run([&](Job& job) { train_ledger(job, options); }); });
  ASSERT_TRUE(cluster.all_exit_with(75, 1));
  // As if the kernel's count of such kills had risen since the step began.
  std::string notes = read_file(directory() / "memory-trials.json");
  const std::size_t count = notes.find("\"oom_kills\": ");
  write_file(directory() / "memory-trials.json",
             notes.replace(count, notes.find('\n', count) - count, "\"oom_kills\": -1"));
  ASSERT_TRUE(launch(2, 0, options));
  EXPECT_THAT(output, HasSubstr("killed by the kernel for lack of memory at a local batch of 32"));
}

TEST_F(Memory, PreemptionsAndOtherErrorsNeverLowerTheCap) {
  for (int launches = 0; launches < 3; ++launches) {
    ASSERT_TRUE(launch(1, 1, limited(1, [] { throw std::runtime_error("a bug"); })));
  }
  ASSERT_TRUE(launch(1, -SIGKILL, limited(1, [] { std::raise(SIGKILL); })));
  ASSERT_TRUE(launch(1, 143, limited(1, [] { std::raise(SIGTERM); })));
  for (int launches = 0; launches < 3; ++launches) {
    ASSERT_TRUE(launch(1, -SIGKILL, limited(1, [] { std::raise(SIGKILL); })));
  }
  ASSERT_TRUE(launch(1, 0, limited(1, [] {})));
  EXPECT_THAT(saved().profile, ElementsAre(testing::Key(ProfileKey{1, 1, 64})));
}

}  // namespace
}  // namespace limber::test
