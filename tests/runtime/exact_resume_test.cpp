// Breaks generated trainers at every point, and compares them with their unbroken runs. For more of
// them, set EXACT_RESUME_SEEDS to a count.

#include <csignal>

#include "fixture.hpp"
#include "generated_trainer.hpp"

namespace limber::test {
namespace {

using Lines = std::vector<std::string>;

class ExactResume : public JobTest, public testing::WithParamInterface<unsigned> {
 protected:
  struct Launch {
    int status = 0;
    std::string output;
  };

  /// Rank `victim` raises `signal` at the probe of that number.
  Launch run_until(int replicas, int point, int victim, int signal, const Environment& more = {}) {
    const auto main = [&](int rank) {
      return run([&](Job& job) {
        int probes = 0;
        trainer.run(job, [&] {
          if (++probes == point && rank == victim) std::raise(signal);
        });
        if (rank == victim) std::printf("probes %d\n", probes);
      });
    };
    Cluster cluster(replicas, directory(), main, more);
    Launch ended;
    for (int rank = 0; rank < replicas; ++rank) {
      const int status = cluster[rank].wait();
      if (rank != victim || signal != SIGKILL) ended.status = status;
    }
    ended.output = output = cluster.output();
    return ended;
  }

  /// Returns the number of the victim's probes.
  int run_unbroken(int replicas, int victim) {
    EXPECT_EQ(run_until(replicas, 0, victim, 0).status, 0) << output;
    result = printed_after("result ");
    onces = printed_after("\nonce ");
    EXPECT_EQ(result.size(), 1) << output;
    return std::stoi(printed_after("probes ").at(0));
  }

  void expect_every_stop_to_be_invisible(int replicas) {
    const int victim = static_cast<int>(GetParam()) % replicas;
    const int points = run_unbroken(replicas, victim);
    for (int point = 1; point <= points && !HasFailure(); ++point) {
      start_another_job();
      std::string all;
      Lines done;
      // The second stop falls anywhere, in the rerun too.
      for (const int at : {point, 1 + point * 7 % 11, 0}) {
        const int status = run_until(replicas, at, victim, SIGTERM).status;
        all += output;
        for (const std::string& once : printed_after("\nonce ")) done.push_back(once);
        ASSERT_TRUE(status == 0 || (at > 0 && status == exit_code::kStopped)) << all;
      }
      EXPECT_EQ(printed_after("result "), result) << "after a stop at " << point << "\n" << all;
      EXPECT_EQ(done, onces) << "after a stop at " << point << "\n" << all;
      EXPECT_THAT(all, Not(HasSubstr("inexact")));
    }
  }

  GeneratedTrainer trainer{GetParam()};
  Lines result;
  Lines onces;
};

unsigned seeds() {
  const char* const count = std::getenv("EXACT_RESUME_SEEDS");
  return count == nullptr ? 8 : std::stoi(count);
}

INSTANTIATE_TEST_SUITE_P(Seed, ExactResume, testing::Range(0U, seeds()));

TEST_P(ExactResume, AfterAStopAnywhere) {
  expect_every_stop_to_be_invisible(1);
}

TEST_P(ExactResume, AfterAStopOfOneOfTwoRanksAnywhere) {
  expect_every_stop_to_be_invisible(2);
}

TEST_P(ExactResume, AfterAKillAnywhereUnlessItWarns) {
  const int victim = static_cast<int>(GetParam() / 2 % 2);
  const int points = run_unbroken(2, victim);
  int exact = 0;
  for (int point = 1; point <= points && !HasFailure(); ++point) {
    start_another_job();
    const Launch killed = run_until(2, point, victim, SIGKILL);
    ASSERT_EQ(killed.status, exit_code::kRestart) << output;
    ASSERT_EQ(run_until(2, 0, victim, 0).status, 0) << killed.output << output;
    if (output.find("is inexact: it was taken between step") != std::string::npos) continue;
    EXPECT_EQ(printed_after("result "), result) << "at " << point << killed.output << output;
    ++exact;
  }
  EXPECT_GT(exact, points / 2);
}

TEST_P(ExactResume, AfterAnyStepLimitIsLifted) {
  run_unbroken(1, 0);
  const std::int64_t steps = saved().step;
  for (std::int64_t limit = 0; limit <= steps && !HasFailure(); ++limit) {
    start_another_job();
    std::string all;
    for (const std::int64_t each : {limit, limit, limit + 1, steps + 100}) {
      ASSERT_EQ(run_until(1, 0, 0, 0, {{"LIMBER_LIMIT_STEPS", std::to_string(each)}}).status, 0);
      all += output;
    }
    EXPECT_EQ(printed_after("result "), result) << "after a limit of " << limit << "\n" << all;
  }
}

}  // namespace
}  // namespace limber::test
