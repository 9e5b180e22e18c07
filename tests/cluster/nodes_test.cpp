// Jobs that span hosts.

#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

#include <array>
#include <cmath>
#include <csignal>
#include <cstring>

#include "cluster/fixtures.hpp"
#include "cluster/hosts.hpp"
#include "support/ledger/ledger.hpp"

namespace limber::test {
namespace {

using Placement = std::vector<int>;  // each rank's host
using Ranks = std::vector<std::unique_ptr<Process>>;
using testing::ElementsAre;
using testing::Not;
using testing::Pair;

// Short of the default timeout.heartbeat, so a loss that only that would end fails the test.
constexpr Seconds kDeadline{25};

class Nodes : public ClusterTest {
 protected:
  void SetUp() override {
    LIMBER_NEEDS(can_make_namespaces(), kNamespaces);
    hosts = std::make_unique<Hosts>(3);
  }

  std::unique_ptr<Process> start_rank(int rank, const Placement& placement,
                                      const Environment& environment = {}) {
    return std::make_unique<Process>(
        hosts->on(placement[rank]) + ledger() + sizes,
        as_rank(rank, static_cast<int>(placement.size()), directory, environment));
  }

  Ranks start(const Placement& placement, const Environment& environment = {}) {
    Ranks ranks;
    for (int rank = 0; rank < std::ssize(placement); ++rank) {
      ranks.push_back(start_rank(rank, placement, environment));
    }
    return ranks;
  }

  Ranks start_training(const Placement& placement, const Environment& environment = {}) {
    Ranks ranks = start(placement, environment);
    ranks[0]->await_output("audited");
    return ranks;
  }

  void finish(const Ranks& ranks) {
    let_finish();
    for (const auto& rank : ranks) EXPECT_EQ(rank->wait(), 0) << rank->err();
  }

  // Whatever is left must save and exit, and another launch must carry on from there.
  void expect_rescue(const Ranks& ranks, const std::string& reason) {
    std::string errors;
    for (const auto& rank : ranks) {
      if (!rank) continue;
      EXPECT_EQ(rank->wait(kDeadline), exit_code::kRestart) << rank->err();
      EXPECT_THAT(rank->err(), HasSubstr(" is saved"));
      errors += rank->err();
    }
    EXPECT_THAT(errors, testing::ContainsRegex(reason));
    const Ranks resumed = start({0, 0});
    finish(resumed);
    EXPECT_THAT(resumed[0]->err(), testing::ContainsRegex("resuming after step [1-9]"));
  }

  std::string connections(int host) {
    return must_run(hosts->on(host) + Arguments{"ss", "-Htn", "state", "established"});
  }

  const Environment impatient{{"LIMBER_TIMEOUT_HEARTBEAT", "2"}};
  std::unique_ptr<Hosts> hosts;
  Arguments sizes;
};

// Writes the last step's mean gradient, and then its gain, which depends on every rank's norms.
int write_gradient(const std::filesystem::path& file) {
  return run([&](Job& job) {
    constexpr std::size_t kSize = 300'007;  // several blocks on each rail, and a ragged end
    const Indices dataset{3 * 11};
    DataLoader train(job, "train", dataset, {.batch_size = 11, .reference_batch_size = 1});
    Gradients gradients(job, kSize);
    const std::span<float> values = gradients.span();
    std::vector<float> result;
    for (auto& step : train) {
      float sum = 0;
      for (const std::int64_t index : step.batch().indices)
        sum += static_cast<float>(index * index);
      for (std::size_t i = 0; i < kSize; ++i) {
        values[i] = sum / static_cast<float>(step.size()) + static_cast<float>(i % 101);
      }
      if (!step.reduce(gradients)) continue;
      result.assign(values.begin(), values.end());
      result.push_back(static_cast<float>(step.lr_factor()));
    }
    write_file(file, {reinterpret_cast<const char*>(result.data()), result.size() * sizeof(float)});
  });
}

TEST_F(Nodes, GiveTheOneNodeGradient) {
  const auto gradient_of = [&](const Placement& placement, const Environment& environment) {
    const Scratch files;
    Cluster ranks(
        static_cast<int>(placement.size()), files / "job",
        [&](int rank) {
          hosts->enter(placement[rank]);
          return write_gradient(files / std::to_string(rank));
        },
        environment);
    EXPECT_TRUE(ranks.all_exit_with(0));
    const auto nodes = std::set(placement.begin(), placement.end()).size();
    EXPECT_THAT(ranks[0].err(), HasSubstr(fmt::format("and {} node", nodes)));
    const std::string bytes = read_file(files / "0");
    for (int rank = 1; rank < ranks.size(); ++rank) {
      EXPECT_TRUE(read_file(files / std::to_string(rank)) == bytes) << "rank " << rank;
    }
    std::vector<float> values(bytes.size() / sizeof(float));
    std::memcpy(values.data(), bytes.data(), bytes.size());
    return values;
  };
  const Environment unshared{{"LIMBER_NETWORK_SHARED_MEMORY", "false"}};
  const Environment halved{{"LIMBER_NETWORK_WIRE", "bfloat16"}};
  const std::vector<std::pair<Placement, Environment>> cases{{{0, 1}, {}},
                                                             {{0, 1, 2}, {}},
                                                             {{0, 1, 1, 0, 1}, {}},
                                                             {{2, 1, 0, 0, 1}, {}},
                                                             {{0, 0, 0}, unshared},
                                                             {{0, 1, 1}, unshared},
                                                             {{0, 0, 1, 1, 2, 2}, {}},
                                                             {{0, 0, 0, 0, 1, 1}, {}},
                                                             {{0, 1}, halved},
                                                             {{0, 0, 1, 1}, halved},
                                                             {{0, 1, 2, 2}, halved}};
  for (const auto& [placement, environment] : cases) {
    SCOPED_TRACE(testing::PrintToString(placement));
    const std::vector<float> expected = gradient_of(Placement(placement.size(), 0), {});
    const std::vector<float> actual = gradient_of(placement, environment);
    ASSERT_EQ(actual.size(), expected.size());
    ASSERT_GT(expected.size(), 1);
    EXPECT_GT(expected.back(), 1);
    double worst = 0;
    for (std::size_t i = 0; i < actual.size(); ++i) {
      ASSERT_TRUE(std::isfinite(actual[i])) << "element " << i;
      worst = std::max(worst, std::abs(actual[i] / expected[i] - 1.0));
    }
    // A value is rounded to 8 bits twice at most.
    EXPECT_LT(worst, environment == halved ? 0x1p-7 : 1e-5);
    EXPECT_EQ(worst > 1e-4, environment == halved);
  }
}

// As a container's seccomp profile may.
void forbid_anonymous_files() {
  std::array<sock_filter, 4> rules{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_memfd_create, 0, 1),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
                                    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog filter{rules.size(), rules.data()};
  ASSERT_EQ(::prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), 0);
}

// The last step has one sample, so one host has nothing but padding.
TEST_F(Nodes, RanksThatCannotShareMemoryFallBackToTcp) {
  Cluster ranks(4, directory, [&](int rank) {
    hosts->enter(rank / 2);
    if (rank >= 2) forbid_anonymous_files();
    return run([](Job& job) {
      train_ledger(job, {.samples = 193, .loader = {.batch_size = 64, .max_local_batch_size = 8}});
    });
  });
  ASSERT_TRUE(ranks.all_exit_with(0));
  EXPECT_THAT(ranks[0].err(), Not(HasSubstr("cannot share memory")));
  EXPECT_THAT(ranks[2].err(), HasSubstr("cannot share memory"));
  EXPECT_THAT(profiled(), ElementsAre(Pair(2, 4)));
}

TEST_F(Nodes, MustAgreeOnTheWire) {
  const auto first = start_rank(0, {0, 1}, {{"LIMBER_NETWORK_WIRE", "bfloat16"}});
  const auto second = start_rank(1, {0, 1});
  EXPECT_NE(second->wait(kDeadline), 0);
  EXPECT_NE(first->wait(kDeadline), 0);
  EXPECT_THAT(first->err() + second->err(), HasSubstr("network.wire"));
}

TEST_F(Nodes, ThatReduceDifferentGradientsAreNamed) {
  Cluster ranks(3, directory, [&](int rank) {
    hosts->enter(rank / 2);
    return run([&](Job& job) {
      const Indices dataset{6};
      DataLoader train(job, "train", dataset, {.batch_size = 6});
      Gradients small(job, 10);
      Gradients large(job, 100'000);
      for (auto& step : train) EXPECT_FALSE(step.reduce(rank < 2 ? small : large));
    });
  });
  EXPECT_TRUE(ranks.all_exit_with(exit_code::kFailed));
  EXPECT_THAT(ranks[1].err(), AllOf(HasSubstr("rank 0 is in step.reduce (Gradients number 1)"),
                                    HasSubstr("rank 2 is in step.reduce (Gradients number 2)")));
}

TEST_F(Nodes, RankZeroTalksToOneRankOfAnotherNode) {
  const Ranks ranks = start_training({0, 1, 1, 1, 1});
  EXPECT_EQ(count_of(connections(0), "\n"), 2) << "one for control and one for gradients";
  finish(ranks);
  EXPECT_THAT(profiled(), ElementsAre(Pair(2, 5)));
}

TEST_F(Nodes, UseTheChosenInterface) {
  const Ranks ranks = start_training({0, 1, 2}, {{"LIMBER_NETWORK_INTERFACE", "eth1"}});
  EXPECT_THAT(connections(1), AllOf(HasSubstr("10.1.0.3"), Not(HasSubstr("10.0.0."))));
  finish(ranks);

  const auto rank = start_rank(1, {0, 1}, {{"LIMBER_NETWORK_INTERFACE", "ib0"}});
  EXPECT_EQ(rank->wait(), exit_code::kBadUsage);
  EXPECT_THAT(rank->err(), HasSubstr("\"ib0\", but must be one of: eth0, eth1, lo"));
}

TEST_F(Nodes, TryRankZerosAddressesInOrder) {
  for (const std::string network : {"10.0.0.1", "10.1.0.1"}) {
    const Ranks ranks = start_training({0, 1, 2});
    EXPECT_EQ(count_of(connections(0), network + ":"), 4) << connections(0);
    ranks[2]->signal(SIGTERM);
    for (const auto& rank : ranks) EXPECT_EQ(rank->wait(), exit_code::kStopped);
    for (const int host : {1, 2}) {
      must_run(hosts->on(host) + Arguments{"ip", "link", "set", "eth0", "down"});
    }
  }
}

TEST_F(Nodes, MeetOverIpv6) {
  if (!std::filesystem::exists("/proc/net/if_inet6")) GTEST_SKIP() << "the kernel has no IPv6";
  for (const int host : {0, 1}) {
    must_run(hosts->on(host) + Arguments{"ip", "-4", "address", "flush", "scope", "global"});
    must_run(hosts->on(host) + Arguments{"ip", "address", "add",
                                         fmt::format("fd00::{}/64", host + 1), "dev", "eth0",
                                         "nodad"});
  }
  finish(start({0, 1}));
  EXPECT_THAT(profiled(), ElementsAre(Pair(2, 2)));
}

TEST_F(Nodes, NameTheRanksThatNeverCame) {
  const Placement placement{0, 1, 1, 2, 2};
  const auto early = start_rank(2, placement);
  const auto first = start_rank(0, placement, {{"LIMBER_TIMEOUT_START", "3"}});
  for (Process* rank : {first.get(), early.get()}) {
    EXPECT_EQ(rank->wait(), exit_code::kRestart);
    EXPECT_THAT(rank->err(), HasSubstr("ranks 1, 3, 4 of 5 did not join within 3 s"));
  }

  const auto alone = start_rank(1, placement, {{"LIMBER_TIMEOUT_START", "0.2"}});
  EXPECT_EQ(alone->wait(), exit_code::kRestart);
  EXPECT_THAT(alone->err(), HasSubstr("rank 0 of 5 did not join within 0.2 s"));
}

TEST_F(Nodes, TurnAwayAnotherTokenOrLaunch) {
  const Environment ours{{"LIMBER_COORDINATOR", "10.0.0.1:29400"},
                         {"LIMBER_TOKEN", "ours"},
                         {"LIMBER_LAUNCH_ID", "new"}};
  Ranks ranks;
  ranks.push_back(start_rank(0, {0, 1}, ours));
  ASSERT_TRUE(in_time([&] { return !must_run(hosts->on(0) + Arguments{"ss", "-Htl"}).empty(); }));
  for (const char* changed : {"LIMBER_TOKEN", "LIMBER_LAUNCH_ID"}) {
    Environment theirs = ours;
    theirs[changed] = "other";
    theirs["LIMBER_LOG_LEVEL"] = "debug";
    start_rank(1, {0, 1}, theirs)->await_output("10.0.0.1:29400: it refused this rank's secret");
  }
  ranks.push_back(start_rank(1, {0, 1}, ours));
  finish(ranks);
}

TEST_F(Nodes, SurviveAKilledHost) {
  for (const int victim : {0, 2}) {
    std::filesystem::remove_all(directory);
    std::filesystem::remove(scratch / "finish");
    Ranks ranks = start_training({0, 1, 2, 1});
    ranks[victim].reset();
    expect_rescue(ranks, fmt::format("rank {} was lost", victim));
  }
}

TEST_F(Nodes, SurviveAHostThatVanishes) {
  Ranks ranks = start_training({0, 1, 1}, impatient);
  hosts->unplug(0);
  ranks[0].reset();
  expect_rescue(ranks, "rank 0 was lost");
}

TEST_F(Nodes, BothSidesOfACutLinkSave) {
  const Ranks ranks = start_training({0, 1}, impatient);
  hosts->unplug(1);
  expect_rescue(ranks, "rank 1 was lost");
}

TEST_F(Nodes, AllOfThreeHostsSaveWhenOneIsCutOff) {
  const Ranks ranks = start_training({0, 1, 2, 2}, impatient);
  hosts->unplug(2);
  expect_rescue(ranks, "rank 2 was lost");
}

TEST_F(Nodes, NoticeACutThatHeartbeatsDoNotCross) {
  sizes = {"samples=16000", "batch=1000"};  // a smaller gradient goes through rank 0 alone
  const Ranks ranks = start_training({0, 1, 2}, impatient);
  hosts->drop_packets(1, 2);
  expect_rescue(ranks, "gradients from rank [12] have not reached it for 2 s");
}

TEST_F(Nodes, SayWhenTheyCannotLinkUp) {
  hosts->drop_packets(1, 2);
  for (const auto& rank : start({0, 1, 2}, impatient)) {
    EXPECT_EQ(rank->wait(kDeadline), exit_code::kRestart);
    EXPECT_THAT(rank->err(), HasSubstr("could not link up with the other nodes in 2 s"));
  }
}

}  // namespace
}  // namespace limber::test
