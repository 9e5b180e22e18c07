#include <csignal>
#include <future>

#include "fixtures.hpp"
#include "limber/checkpoint/internal/rescue.hpp"

namespace limber::test {
namespace {

constexpr Seconds kShort{0.05};

class Leases : public testing::Test {
 protected:
  /// A lease that must be had without any wait.
  Lease acquire_at_once() {
    return Lease::acquire(job.path(), kPatience, {}, [] { return true; });
  }

  std::unique_ptr<Process> start_peer(std::uint64_t generation, const Arguments& actions,
                                      std::string_view ready) {
    Arguments command = {program("checkpoint_peer"), job.path(), std::to_string(generation)};
    command.insert(command.end(), actions.begin(), actions.end());
    auto peer = std::make_unique<Process>(command);
    peer->await_output(ready);
    return peer;
  }

  static void freeze(const Process& process) {
    process.signal(SIGSTOP);
    const Path stat = fmt::format("/proc/{}/stat", process.pid());
    ASSERT_TRUE(eventually([&] { return read_file(stat).find(") T ") != std::string::npos; }));
  }

  static void kill(Process& process) {
    process.signal(SIGKILL);
    process.wait();
  }

  CheckpointStore store_of(std::uint64_t generation) {
    return {job.path(), {.keep = 100, .generation = generation}, log.logger()};
  }

  /// As a survivor of generation 1 that holds `step`.
  std::int64_t rescue(std::int64_t step, Seconds patience = kPatience) {
    const auto save = [&] {
      store_of(1).save(snapshot_at(step));
      return step;
    };
    return save_as_survivor(job.path(), 1, save, patience, log.logger());
  }

  Scratch job;
  LogCapture log;
};

TEST_F(Leases, FollowAnExitOrAKillAtOnce) {
  EXPECT_EQ(acquire_at_once().generation(), 1);
  const auto holder = start_peer(0, {"hold"}, "holding");
  const auto member = start_peer(2, {"hold"}, "holding");
  EXPECT_EQ(Lease::held_generation(job.path()), 2);
  kill(*holder);
  kill(*member);
  EXPECT_EQ(Lease::held_generation(job.path()), std::nullopt);
  EXPECT_EQ(acquire_at_once().generation(), 3);
  EXPECT_EQ(FileSystem::real().list(job / "lease"), Arguments{"3"});
}

TEST_F(Leases, RefuseASecondLiveJob) {
  const auto holder = start_peer(0, {"hold"}, "holding");
  EXPECT_THAT(
      [&] { Lease::acquire(job.path(), kPatience, {}); },
      ThrowsMessage<UsageError>(AllOf(HasSubstr(job.path().string()),
                                      HasSubstr(fmt::format("process {} ", holder->pid())))));
  EXPECT_EQ(Lease::held_generation(job.path()), 1);
}

TEST_F(Leases, GoToOneOfManySimultaneousLaunches) {
  std::vector<std::future<Lease>> attempts(8);
  for (auto& attempt : attempts) {
    attempt =
        std::async(std::launch::async, [&] { return Lease::acquire(job.path(), kPatience, {}); });
  }
  std::vector<Lease> winners;
  int refused = 0;
  for (auto& attempt : attempts) {
    try {
      winners.push_back(attempt.get());
    } catch (const UsageError&) {
      ++refused;
    }
  }
  EXPECT_EQ(refused, 7);
  EXPECT_FALSE(winners.at(0).lost());
}

TEST_F(Leases, AreTakenFromAFrozenHolderWhoThenCannotSave) {
  const auto holder = start_peer(0, {"5", "await-loss", "6"}, "holding");
  freeze(*holder);
  EXPECT_THAT([&] { acquire_at_once(); }, ThrowsMessage<Error>(HasSubstr("stopped while waiting")));
  const Lease lease = Lease::acquire(job.path(), kShort, log.logger());
  EXPECT_THAT(log.text(), HasSubstr("over from generation 1"));
  holder->signal(SIGCONT);
  holder->wait();
  EXPECT_THAT(holder->out(), HasSubstr("a later launch (generation 2) has taken"));
  EXPECT_EQ(steps_in(job.path()), Steps{5});
  EXPECT_THROW(Lease::join(job.path(), 1), LeaseLost);
  EXPECT_FALSE(lease.lost());
}

TEST_F(Leases, WaitForTheSurvivorsOfTheLastLaunch) {
  std::optional<Lease> holder = acquire_at_once();
  std::optional<Lease> survivor = Lease::join(job.path(), 1);
  holder.reset();
  int polls = 0;
  const Lease lease = Lease::acquire(job.path(), kPatience, {}, [&] {
    if (++polls == 5) {
      rescue(7);
      survivor.reset();
    }
    return false;
  });
  EXPECT_EQ(store_of(lease.generation()).load_newest(), snapshot_at(7));
}

TEST_F(Leases, WaitRatherThanRefuseWhileRank0IsASurvivor) {
  const auto holder = start_peer(0, {"hang-in-rescue"}, "elected");
  EXPECT_EQ(Lease::acquire(job.path(), kShort, {}).generation(), 2);
}

TEST_F(Leases, DistrustAFreeLockWhileAHolderOnAnotherHostBeats) {
  acquire_at_once();
  int beat = 0;
  const auto beat_elsewhere = [&] {
    write_file(job / "lease/1/pulse", fmt::format("{}\nprocess 7 on another.invalid\n", ++beat));
    return false;
  };
  beat_elsewhere();
  EXPECT_THAT([&] { Lease::acquire(job.path(), kPatience, {}, beat_elsewhere); },
              ThrowsMessage<UsageError>(HasSubstr("another.invalid")));
}

TEST_F(Leases, OutrankCheckpointsThatWereCopiedWithoutThem) {
  store_of(41).save(snapshot_at(1));
  std::filesystem::remove_all(job / "lease");
  EXPECT_EQ(acquire_at_once().generation(), 42);
}

TEST_F(Leases, CannotBeJoinedInAnotherDirectory) {
  EXPECT_THAT([&] { Lease::join(job.path(), 1); },
              ThrowsMessage<UsageError>(HasSubstr("not the directory that rank 0 uses")));
}

TEST(Fence, ASaveThatWakesAtAnyOperationAfterATakeoverChangesNothing) {
  int fenced = 0;
  for (int moment = 0, operations = 0; moment <= operations; ++moment) {
    const Scratch job;
    LogCapture log;
    CheckpointStore(job.path(), {.generation = 1}, {}).save(snapshot_at(1));
    std::optional<Steps> at_takeover;
    operations = 0;
    HookedFileSystem files(FileSystem::real(), [&](std::string_view) {
      if (operations++ != moment) return;
      Lease::acquire(job.path(), kPatience, {});
      at_takeover = steps_in(job.path());
      // Another late rank, frozen just before it created the old generation's folder.
      std::filesystem::create_directory(job / "lease/1");
    });
    try {
      CheckpointStore(job.path(), {.keep = 1, .generation = 1}, log.logger(), files)
          .save(snapshot_at(2));
      EXPECT_THAT(at_takeover.value_or(Steps{2}), testing::Contains(2));
    } catch (const LeaseLost&) {
      ++fenced;
    }
    EXPECT_EQ(steps_in(job.path()), at_takeover.value_or(Steps{2})) << "at operation " << moment;
    EXPECT_EQ(log.text(), "") << "the takeover passed for trouble with the disk";
  }
  EXPECT_GT(fenced, 15);
}

TEST_F(Leases, ASaveThatWakesBetweenPublishingAndPruningPrunesNothingAndSaysWhy) {
  store_of(1).save(snapshot_at(1));
  int renames = 0;
  HookedFileSystem files(FileSystem::real(), [&](std::string_view operation) {
    if (operation == "rename" && ++renames == 2) acquire_at_once();
  });
  CheckpointStore stale(job.path(), {.keep = 1, .generation = 1}, {}, files);
  EXPECT_THROW(stale.save(snapshot_at(2)), LeaseLost);
  EXPECT_EQ(steps_in(job.path()), (Steps{2, 1}));
}

using Rescue = Leases;

TEST_F(Rescue, OneOfManySurvivorsSavesAndAllWaitForIt) {
  std::vector<std::future<Steps>> survivors(6);
  for (int rank = 0; rank < 6; ++rank) {
    survivors[rank] = std::async(std::launch::async, [&, rank] {
      const std::int64_t step = rescue(10 + rank);
      EXPECT_EQ(steps_in(job.path()), Steps{step});
      return Steps{step};
    });
  }
  for (auto& survivor : survivors) {
    const Steps returned = survivor.get();
    EXPECT_EQ(returned, steps_in(job.path()));
  }
}

TEST_F(Rescue, AnotherTakesOverWhenTheElectedOneDies) {
  const auto elected = start_peer(0, {"hang-in-rescue"}, "elected");
  auto saved = std::async(std::launch::async, [&] { return rescue(3); });
  EXPECT_EQ(saved.wait_for(kShort), std::future_status::timeout);
  kill(*elected);
  EXPECT_EQ(saved.get(), 3);
  EXPECT_EQ(log.text(), "");
}

TEST_F(Rescue, AnotherTakesOverWhenTheElectedOneFreezes) {
  const auto elected = start_peer(0, {"hang-in-rescue"}, "elected");
  freeze(*elected);
  EXPECT_EQ(rescue(3, kShort), 3);
  EXPECT_THAT(log.text(), HasSubstr("has not finished in 0.05 s"));
  EXPECT_EQ(rescue(4), 3);
}

TEST_F(Rescue, AnotherTakesOverWhenTheElectedOneFails) {
  EXPECT_THROW(save_as_survivor(job.path(), 1, []() -> std::int64_t { throw Error("no state"); },
                                kPatience, {}),
               Error);
  EXPECT_EQ(rescue(3), 3);
  EXPECT_EQ(log.text(), "");
}

TEST_F(Rescue, IsRefusedToAnEarlierGeneration) {
  acquire_at_once();
  acquire_at_once();
  EXPECT_THROW(rescue(3), LeaseLost);
  EXPECT_EQ(steps_in(job.path()), Steps{});
}

}  // namespace
}  // namespace limber::test
