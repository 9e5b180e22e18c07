// Processes that start in the directory of a running job.

#include <malloc.h>

#include <thread>

#include "fixture.hpp"
#include "support/unequal_replicas.hpp"

namespace limber::test {
namespace {

TEST_F(Elastic, TakesInAProcessWhateverItsRankAndShowsTheChange) {
  settings = {{"LIMBER_TRACE_EVERY", "64"}, {"LIMBER_TRACE_RANKS", "2"}};
  launch(2, 1, 3);
  ASSERT_TRUE(trains_on({0, 1}));
  Process& joiner = join({{"LIMBER_RANK", "0"}});
  joiner.await_output("wrote the trace");
  EXPECT_THAT(joiner.err(), HasSubstr("from a peer"));
  expect_to_finish_on({0, 1, 0});
  EXPECT_EQ(joiner.wait(), 0);

  std::set<int> sizes;
  for (const auto& [key, row] : read_job_record(directory).profile) sizes.insert(key.num_replicas);
  EXPECT_THAT(sizes, ElementsAre(2, 3));
  const Outcome report =
      run_command({program("limber"), "report", directory, "--output", scratch / "report.html"});
  EXPECT_THAT(read_file(scratch / "report.html"),
              AllOf(HasSubstr("1 live resize and 0 restarts"), HasSubstr("Live resize after step")))
      << report.err;
}

TEST_F(Elastic, LetsAJoinerWaitForRoom) {
  launch(2, 2, 2);
  ASSERT_TRUE(trains_on({0, 1}));
  Process& impatient = join();
  impatient.await_output("waiting for a place");
  EXPECT_EQ(read_elastic_status(directory).generation, 1);
  impatient.signal(SIGTERM);
  EXPECT_EQ(impatient.wait(), exit_code::kStopped);

  Process& late = join();
  late.await_output("asking to join");
  expect_to_finish_on({0, 1});
  EXPECT_EQ(late.wait(), 0);
  EXPECT_EQ(join().wait(), 0) << "the job has finished";
}

TEST_F(Elastic, GivesUpOnRoomAfterTheStartTimeout) {
  settings["LIMBER_TIMEOUT_START"] = "1";
  launch(1, 1, 1);
  ASSERT_TRUE(trains_on({0}));
  EXPECT_EQ(join().wait(), exit_code::kRestart);
  EXPECT_THAT(output(), HasSubstr("the job has its elastic.max_replicas"));
  expect_to_finish_on({0});
}

TEST_F(Elastic, TurnsAwayAnotherProgramWithoutAChange) {
  launch(2, 1, 3);
  ASSERT_TRUE(trains_on({0, 1}));
  Process& seeded = join({{"LIMBER_SEED", "7"}});
  EXPECT_EQ(seeded.wait(), exit_code::kBadUsage);
  EXPECT_THAT(seeded.err(), HasSubstr("differs in its setting seed\n"));
  Process other = start_rank(2, 3, settings);
  EXPECT_EQ(other.wait(), exit_code::kBadUsage);
  EXPECT_THAT(other.err(), HasSubstr("differs in its arguments, executable"));
  Process rigid = start_rank(2, 3);
  EXPECT_EQ(rigid.wait(), exit_code::kBadUsage);
  EXPECT_THAT(rigid.err(), HasSubstr("set elastic.min_replicas"));
  expect_to_finish_on({0, 1});
  EXPECT_EQ(read_elastic_status(directory).generation, 1);
}

TEST_F(Elastic, GoesOnWithoutAJoinerWhoseSetUpFailsOrDisagrees) {
  settings = kQuickHeartbeat;
  trainer = [this](Job& job) {
    if (launch_rank() == 2) options.samples += 1;
    if (launch_rank() == 3) throw Error("no data on this node");
    if (launch_rank() == 4) job.group().barrier();
    if (launch_rank() == 5) die();
    if (launch_rank() == 6) freeze();
    train(job);
  };
  launch(2, 2, 3);
  for (const int status : {2, 2, 2, -SIGKILL}) {
    ASSERT_TRUE(trains_on({0, 1}));
    EXPECT_EQ(join().wait(), status) << output();
  }
  await_frozen(join());
  expect_to_finish_on({0, 1});
}

TEST_F(Elastic, WaitsOnlyOnceForAJoinerWhoseSetUpIsTooSlow) {
  settings = {{"LIMBER_TIMEOUT_HEARTBEAT", "1"}, {"LIMBER_TIMEOUT_COLLECTIVE", "2"}};
  trainer = [this](Job& job) {
    if (launch_rank() == 1) await_file(scratch / "ready");
    train(job);
  };
  launch(1, 1, 2);
  ASSERT_TRUE(trains_on({0}));
  join().await_output("from a peer");
  ASSERT_TRUE(trains_on({0}));
  write_file(scratch / "ready", "");
  EXPECT_EQ(process(1).wait(), exit_code::kRestart) << output();
  expect_to_finish_on({0});
}

TEST_F(Elastic, AdaptsItsBatchInTheFirstStepAtANewSize) {
  // Steps that cost much at any batch, on gradients that are mostly noise, favour a larger batch.
  trainer = [](Job& job) {
    const Indices data{std::int64_t{1} << 40};
    Gradients gradients(job, 64);
    DataLoader train(job, "train", data,
                     {.batch_size = 4, .max_batch_size = 4096, .max_local_batch_size = 16});
    const std::int64_t first = job.steps();
    for (auto& step : train) {
      if (job.replicas() > 1) return job.log("batch {} after {}", step.batch_size(), first);
      for (int i = 0; i < 64; ++i) gradients.span()[i] = (step.seed() >> i & 1) != 0 ? 5 : -3;
      std::this_thread::sleep_for(std::chrono::milliseconds(10));
      if (step.reduce(gradients) && step.batch_size() >= 16)
        job.log("grown to {}", step.batch_size());
    }
  };
  launch(1, 1, 2);
  process(0).await_output("grown to 16\n");
  EXPECT_EQ(join().wait(), 0) << output();
  EXPECT_EQ(process(0).wait(), 0);
  const std::string out = process(0).out();
  EXPECT_GE(std::stoi(out.substr(out.rfind("batch ") + 6)), 32) << output();
}

TEST_F(Elastic, BalancesEachGroupAfreshAsASlowProcessChangesItsRank) {
  options.samples = 203;
  options.loader = {.batch_size = 24, .balance_replicas = true};
  hooks.emplace_back([replicas = UnequalReplicas()](const Moment& moment) mutable {
    Job& job = moment.job;
    replicas.slow_rank = launch_rank() == 1 ? job.rank() : -1;
    if (moment.place == Place::kBackward) {
      replicas.samples = 0;  // of a step that a loss has cut short
      replicas.work(job, *moment.step);
      if (replicas.balanced(job, *moment.step)) job.log("balanced on {}", job.replicas());
    }
  });
  launch(2, 1, 3);
  process(0).await_output("balanced on 2");
  join();
  process(0).await_output("balanced on 3");
  process(0).signal(SIGKILL);
  process(1).await_output("balanced on 2");
  expect_to_finish_on({1, 2});
}

TEST_F(Elastic, RefusesBoundsThatCannotHold) {
  const auto refusal = [&](int replicas, const Environment& environment) {
    Process rank = start_rank(0, replicas, environment);
    EXPECT_EQ(rank.wait(), exit_code::kBadUsage);
    return rank.err();
  };
  const std::string least = "LIMBER_ELASTIC_MIN_REPLICAS", most = "LIMBER_ELASTIC_MAX_REPLICAS";
  EXPECT_THAT(refusal(1, {{most, "2"}}), HasSubstr("elastic.min_replicas is unset"));
  EXPECT_THAT(refusal(1, {{least, "0"}}), HasSubstr("from 1 to 256"));
  EXPECT_THAT(refusal(2, {{least, "2"}, {most, "1"}}), HasSubstr("elastic.max_replicas is 1"));
  EXPECT_THAT(refusal(3, {{least, "1"}, {most, "2"}}), HasSubstr("be at most 2"));
  EXPECT_THAT(refusal(1, {{least, "1"}, {"LIMBER_DIR", ""}}), HasSubstr("LIMBER_DIR is unset"));
}

struct Resources {
  static std::ptrdiff_t entries(const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  }

  std::ptrdiff_t threads = entries("/proc/self/task");
  std::ptrdiff_t descriptors = entries("/proc/self/fd");
  int mappings = count_of(read_file("/proc/self/maps"), "\n");
  std::size_t heap = mallinfo2().uordblks + mallinfo2().hblkhd;
};

// Its sockets stay open, so nothing else would wake the thread that waits for its gradient.
TEST_F(Elastic, KeepsNoThreadWaitingForAFrozenRank) {
  settings = kQuickHeartbeat;
  settings["LIMBER_NETWORK_SHARED_MEMORY"] = "false";
  hooks.emplace_back([steps = 0](const Moment& moment) mutable {
    if (launch_rank() == 1 && moment.place == Place::kBackward && ++steps == 2) std::raise(SIGSTOP);
  });
  launch(1, 1, 2);
  ASSERT_TRUE(trains_on({0}));
  const std::string tasks = fmt::format("/proc/{}/task", process(0).pid());
  const std::ptrdiff_t before = Resources::entries(tasks.c_str());
  join();
  ASSERT_TRUE(eventually([&] { return count_of(process(0).err(), "going on") >= 2; })) << output();
  ASSERT_TRUE(trains_on({0}));
  EXPECT_TRUE(eventually([&] { return Resources::entries(tasks.c_str()) <= before; }));
  expect_to_finish_on({0});
}

class ManyChanges : public Elastic, public testing::WithParamInterface<bool> {};

INSTANTIATE_TEST_SUITE_P(Through, ManyChanges, testing::Bool(),
                         [](const auto& way) { return way.param ? "SharedMemory" : "Tcp"; });

// Each joiner is killed, or leaves, in its second step, which makes two changes.
TEST_P(ManyChanges, LeakNothing) {
  constexpr int kWarmUp = 20;
  const char* const asked = std::getenv("ELASTIC_CHANGES");
  const int joiners = kWarmUp + (asked != nullptr ? std::stoi(asked) : 100) / 2;
  settings = {{"LIMBER_NETWORK_SHARED_MEMORY", GetParam() ? "true" : "false"},
              {"LIMBER_LOG_LEVEL", "error"}};
  options.samples = 128;
  hooks.emplace_back([steps = 0](const Moment& moment) mutable {
    if (launch_rank() == 0 || moment.place != Place::kBackward || ++steps != 2) return;
    std::raise(launch_rank() % 2 == 0 ? SIGKILL : SIGTERM);
  });
  hooks.emplace_back([&, before = std::optional<Resources>()](const Moment& moment) mutable {
    const std::filesystem::path request = scratch / "measure";
    if (moment.place != Place::kEpochStart || !exists(request)) return;
#if !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)  // whose allocators differ
    constexpr std::size_t kSlack = 64 << 10;
    EXPECT_TRUE(!before || eventually([&] { return Resources().heap < before->heap + kSlack; }))
        << Resources().heap << " after " << before->heap;
    EXPECT_LE(Resources().mappings, before.value_or(Resources()).mappings + 40);  // cached stacks
#endif
    EXPECT_TRUE(!before || eventually([&] {
      const Resources now;
      // A group opens its history and its curves at its first record, maybe after the first count.
      return now.threads <= before->threads && now.descriptors <= before->descriptors + 2;
    }));
    before.emplace();
    std::filesystem::remove(request);
  });
  launch(1, 1, 2);
  ASSERT_TRUE(trains_on({0}));
  for (int number = 1; number <= joiners; ++number) {
    const int status = join({{"LIMBER_RANK", std::to_string(number)}}).wait();
    ASSERT_EQ(status, number % 2 == 0 ? -SIGKILL : exit_code::kStopped) << output();
    processes.pop_back();
    if (number != kWarmUp && number != joiners) continue;
    ASSERT_TRUE(trains_on({0}));
    write_file(scratch / "measure", "");
    ASSERT_TRUE(eventually([&] { return !exists(scratch / "measure"); }, 3 * kPatience));
  }
  expect_to_finish_on({0});
}

}  // namespace
}  // namespace limber::test
