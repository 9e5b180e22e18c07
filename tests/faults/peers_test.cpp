// What the other ranks do when one dies, freezes, hangs, throws or disagrees.

#include <sched.h>
#include <unistd.h>

#include <limits>
#include <thread>

#include "faults/fixture.hpp"

namespace limber::test {
namespace {

using testing::AnyOf;
using testing::Optional;

constexpr std::int64_t kAccumulating = 8;  // three micro-batches a step, on three replicas

std::string lost(int rank) {
  return fmt::format("rank {} was lost", rank);
}

void expect_all_say(Cluster& job, const std::string& text, int except = -1) {
  for (int rank = 0; rank < job.size(); ++rank) {
    if (rank == except) continue;
    EXPECT_THAT(job[rank].err(), HasSubstr(text)) << "on rank " << rank;
  }
}

struct Scene {
  const char* name;
  Place place;
  std::int64_t steps;  ///< Committed when the fault strikes.
  std::int64_t saved;  ///< The last step whose reduction was complete.
  std::optional<std::int64_t> max_local_batch_size;
  bool shared_memory = true;
};

const std::vector<Scene> kScenes = {
    {"Backward", Place::kBackward, 5, 5},
    {"Update", Place::kUpdate, 5, 6},
    {"Accumulation", Place::kBackward, 20, 20, kAccumulating},
    {"Evaluation", Place::kEvaluation, kStepsPerEpoch, kStepsPerEpoch},
    {"PlainCode", Place::kEpochEnd, kStepsPerEpoch, kStepsPerEpoch},
    {"LastPlainCode", Place::kEpochEnd, 2 * kStepsPerEpoch, 2 * kStepsPerEpoch},
    {"Tcp", Place::kBackward, 5, 5, std::nullopt, false},
};

class OneRank : public Faults, public testing::WithParamInterface<std::tuple<std::size_t, int>> {
 protected:
  void expect_survival(const std::function<void()>& fault, const std::string& cause,
                       const Environment& timeouts, std::optional<int> victim_status) {
    const Environment network = {{"LIMBER_NETWORK_SHARED_MEMORY", scene.shared_memory ? "1" : "0"}};
    Environment environment = timeouts;
    environment.insert(network.begin(), network.end());
    const LedgerOptions options{
        .loader = {.batch_size = 64, .max_local_batch_size = scene.max_local_batch_size},
        .at = at(scene.place, victim, scene.steps, fault)};
    {
      Cluster job = start(3, options, environment);
      ASSERT_TRUE(job.all_exit_with(75, victim));
      expect_all_say(job, cause, victim);
      if (victim_status) {
        EXPECT_EQ(job[victim].wait(), *victim_status);
      }
    }
    // Over TCP, the victim can finish a reduction that a survivor never sees the end of.
    EXPECT_THAT(saved_step(),
                Optional(AnyOf(scene.saved, scene.saved - (scene.shared_memory ? 0 : 1))));
    expect_unharmed(3, options, network);
  }

  const Scene& scene = kScenes[std::get<0>(GetParam())];
  const int victim = std::get<1>(GetParam());
};

std::string name_of(const testing::TestParamInfo<OneRank::ParamType>& test) {
  const auto [scene, victim] = test.param;
  return fmt::format("{}OnRank{}", kScenes[scene].name, victim);
}

INSTANTIATE_TEST_SUITE_P(In, OneRank,
                         testing::Combine(testing::Range<std::size_t>(0, kScenes.size()),
                                          testing::Values(0, 2)),
                         name_of);

TEST_P(OneRank, Dies) {
  // No timeout can come to the rescue.
  expect_survival(die, lost(victim), {{"LIMBER_TIMEOUT_HEARTBEAT", "1000"}}, -SIGKILL);
}

TEST_P(OneRank, Throws) {
  expect_survival([] { throw std::runtime_error("a bad label"); },
                  fmt::format("rank {} failed: a bad label", victim), {}, 1);
}

// These wait out a timeout, so they take a sample of the scenes.
class OneRankStops : public OneRank {};

INSTANTIATE_TEST_SUITE_P(In, OneRankStops,
                         testing::Values(std::tuple(0, 0), std::tuple(2, 2), std::tuple(3, 0),
                                         std::tuple(4, 1), std::tuple(6, 2)),
                         name_of);

TEST_P(OneRankStops, Frozen) {
  expect_survival(freeze, lost(victim) + ": it is frozen", kQuickHeartbeat, std::nullopt);
}

TEST_P(OneRankStops, ButLives) {
  expect_survival(hang, fmt::format(": rank {} is alive but did not reach", victim),
                  {{"LIMBER_TIMEOUT_COLLECTIVE", "2"}}, std::nullopt);
}

using Peers = Faults;

TEST_F(Peers, ARankThatThrowsPrintsTheMessage) {
  Cluster job = start(2, {.at = at(Place::kBackward, 1, 3, [] { throw Error("a bad label"); })});
  EXPECT_EQ(job[1].wait(), 1);
  EXPECT_THAT(job[1].err(), HasSubstr("a bad label"));
}

TEST_F(Peers, ASurvivorInALongStepNamesTheDeadAtOnceAndSavesLater) {
  Cluster job = start(2, {.at = [&](const Moment& moment) {
                        at(Place::kBackward, 0, 7, [&] {
                          await_file(scratch / "busy");
                          die();
                        })(moment);
                        at(Place::kBackward, 1, 7, [&] {
                          write_file(scratch / "busy", "");
                          await_file(scratch / "go");
                        })(moment);
                      }});
  job[1].await_output(lost(0));
  write_file(scratch / "go", "");
  EXPECT_EQ(job[1].wait(), 75);
  EXPECT_THAT(saved_step(), Optional(7));
}

TEST_F(Peers, TwoDieAtOnce) {
  Cluster job = start(4, {.at = [](const Moment& moment) {
                        for (const int rank : {0, 2}) at(Place::kBackward, rank, 9, die)(moment);
                      }});
  for (const int rank : {1, 3}) {
    EXPECT_EQ(job[rank].wait(), 75) << job.output();
    EXPECT_THAT(job[rank].err(), AnyOf(HasSubstr(lost(0)), HasSubstr(lost(2))));
  }
  EXPECT_THAT(saved_step(), Optional(9));
  expect_unharmed(4);
}

TEST_F(Peers, OneDiesWhileAnotherIsFrozen) {
  {
    Cluster job = start(3, {.at = at(Place::kBackward, 0, 9, freeze)}, kQuickHeartbeat);
    await_frozen(job[0]);
    job[1].signal(SIGKILL);
    EXPECT_EQ(job[2].wait(), 75) << job.output();
  }
  EXPECT_THAT(saved_step(), Optional(9));
  expect_unharmed(3);
}

TEST_F(Peers, AnotherSurvivorSavesIfTheFirstDiesSaving) {
  const auto first_saver_dies = [&] {
    if (create_directory(scratch / "died")) die();
  };
  Cluster job = start(3, {.at = [&](const Moment& moment) {
                        if (moment.job.steps() == 1) before_each_sync(first_saver_dies);
                        at(Place::kBackward, 0, 9, die)(moment);
                      }});
  EXPECT_THAT((std::array{job[1].wait(), job[2].wait()}),
              testing::UnorderedElementsAre(75, -SIGKILL));
  EXPECT_THAT(saved_step(), Optional(9));
  expect_unharmed(3);
}

TEST_F(Peers, TheOthersSaveIfRank0DiesInTheSaveOfAStop) {
  Cluster job = start(3, {.at = at(Place::kBackward, 0, 4, [] {
                            before_each_sync(die);
                            std::raise(SIGTERM);
                          })});
  ASSERT_TRUE(job.all_exit_with(75, 0));
  EXPECT_THAT(saved_step(), Optional(5));
  expect_unharmed(3);
}

TEST_F(Peers, EveryNodeLearnsOfALossOnAnother) {
  in_namespaces([&] {
    for (const int victim : {0, 1, 2, 3}) {
      directory = scratch / std::to_string(victim);
      const LedgerOptions options{.at = at(Place::kBackward, victim, 9, die)};
      Cluster job(4, directory, [&](int rank) {
        EXPECT_EQ(::unshare(CLONE_NEWUTS), 0);
        EXPECT_EQ(::sethostname(rank < 2 ? "a" : "b", 1), 0);
        return run([&](Job& own) { train_ledger(own, options); });
      });
      ASSERT_TRUE(job.all_exit_with(75, victim));
      EXPECT_THAT(job[0].err(), HasSubstr("2 nodes"));
      expect_all_say(job, lost(victim), victim);
      EXPECT_THAT(saved_step(), Optional(AnyOf(8, 9)));
      EXPECT_TRUE(start(3, LedgerOptions()).all_exit_with(0));
    }
  });
}

TEST_F(Peers, ASlowStepIsNotAFreeze) {
  const auto slow = [] { std::this_thread::sleep_for(Seconds(1.5)); };
  EXPECT_TRUE(start(3, {.at = at(Place::kBackward, 0, 3, slow)}, kQuickHeartbeat).all_exit_with(0));
}

TEST_F(Peers, AJobThatIsSuspendedAsAWholeBlamesNobody) {
  Cluster job = start(2, {.at = at(Place::kBackward, 1, 3, freeze)},
                      {{"LIMBER_TIMEOUT_HEARTBEAT", "1"}, {"LIMBER_TIMEOUT_COLLECTIVE", "2"}});
  await_frozen(job[1]);
  job[0].signal(SIGSTOP);
  std::this_thread::sleep_for(Seconds(2.3));  // the suspension outlasts both timeouts
  for (const int rank : {0, 1}) job[rank].signal(SIGCONT);
  EXPECT_TRUE(job.all_exit_with(0));
}

TEST_F(Peers, DifferentCollectivesAreAnError) {
  Cluster job = start(3, [](Job& own) {
    if (own.rank() == 2) std::ignore = own.group().allreduce(1);
    own.group().barrier();
  });
  EXPECT_TRUE(job.all_exit_with(1));
  expect_all_say(job, "rank 0 is in a barrier, but rank 2 is in an allreduce");
}

TEST_F(Peers, ACollectiveThatTheOthersNeverCallIsAnErrorAndLosesNothing) {
  Cluster job = start(3, {.at = [](const Moment& moment) {
                        at(Place::kBackward, 1, 6, [&] { moment.job.group().barrier(); })(moment);
                      }});
  EXPECT_TRUE(job.all_exit_with(1));
  expect_all_say(job, "ranks called different collectives");
  expect_all_say(job, "rank 1 is in a barrier");
  EXPECT_THAT(saved_step(), Optional(6));
}

TEST_F(Peers, ARankThatEndsEarlyIsAnError) {
  Cluster job = start(2, [](Job& own) { train_ledger(own, {.epochs = 1 + own.rank()}); });
  EXPECT_TRUE(job.all_exit_with(1));
  expect_all_say(job, "ranks called different collectives");
}

TEST_F(Peers, DifferentOptionsAreNamed) {
  const std::map<std::string, LedgerOptions> cases = {
      {"the dataset's size is 1000 on rank 2", {.samples = 1000}},
      {"batch_size is 32 on rank 2", {.loader = {.batch_size = 32}}},
      {"shuffle is false on rank 2", {.loader = {.batch_size = 64, .shuffle = false}}}};
  for (const auto& odd : cases) {
    Cluster job = start(
        3, [&](Job& own) { train_ledger(own, own.rank() == 2 ? odd.second : LedgerOptions()); });
    EXPECT_TRUE(job.all_exit_with(2));
    expect_all_say(job, odd.first);
  }
}

TEST_F(Peers, DifferentSettingsAreNamed) {
  Process first = start_rank(0, 2);
  Process second = start_rank(1, 2, {{"LIMBER_SEED", "7"}});
  for (Process* rank : {&first, &second}) {
    EXPECT_EQ(rank->wait(), 2);
    EXPECT_THAT(rank->err(), HasSubstr("seed is 7 on rank 1"));
  }
}

TEST_F(Peers, ARankThatNeverComesIsNamed) {
  Process alone = start_rank(0, 2, {{"LIMBER_TIMEOUT_START", "1"}});
  EXPECT_EQ(alone.wait(), 75);
  EXPECT_THAT(alone.err(), HasSubstr("rank 1 of 2 did not join"));
}

TEST_F(Peers, ANonFiniteGradientSkipsThatUpdateEverywhere) {
  using Limits = std::numeric_limits<float>;
  const auto spoil = [](const Moment& moment) {
    if (moment.place == Place::kUpdate) {
      EXPECT_THAT(moment.step->number(), Not(AnyOf(4, 9)));
    }
    at(Place::kBackward, 2, 3, [&] { moment.gradient.back() = Limits::quiet_NaN(); })(moment);
    at(Place::kBackward, 0, 8, [&] {
      if (!moment.step->is_last()) moment.gradient.front() = Limits::infinity();
    })(moment);
  };
  Cluster job = start(3,
                      {.loader = {.batch_size = 64, .max_local_batch_size = kAccumulating},
                       .at = spoil,
                       .audit = false},
                      {{"LIMBER_LIMIT_NON_FINITE_STEPS", "2"}});
  ASSERT_TRUE(job.all_exit_with(0));
  EXPECT_THAT(job[0].err(), AllOf(HasSubstr("step 4: the gradient is not finite"),
                                  HasSubstr("step 9: the gradient is not finite")));
  EXPECT_THAT(job[0].out(), HasSubstr(fmt::format("\"applied\": {},", 2 * 1003 - 2 * 64)));
}

TEST_F(Peers, ManyNonFiniteGradientsInARowEndTheJob) {
  const auto spoil = [](const Moment& moment) {
    if (moment.place == Place::kBackward && moment.job.rank() == 1 && moment.job.steps() >= 5) {
      moment.gradient[0] = std::numeric_limits<float>::quiet_NaN();
    }
  };
  Cluster job = start(2, {.at = spoil, .audit = false});
  EXPECT_TRUE(job.all_exit_with(1));
  expect_all_say(job, "not finite in 20 steps in a row, up to step 25");
}

}  // namespace
}  // namespace limber::test
