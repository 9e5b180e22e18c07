// States too large to copy freely: under a real cap on memory, and between marks.

#include <sys/resource.h>
#include <unistd.h>

#include <fstream>
#include <thread>

#include "fixture.hpp"
#include "support/control_group.hpp"

namespace limber::test {
namespace {

namespace fs = std::filesystem;

constexpr std::size_t kMiB = std::size_t{1} << 20;
constexpr std::size_t kStateBytes = 128 * kMiB;

struct Blank {
  [[nodiscard]] static std::int64_t size() { return 8; }
  [[nodiscard]] static int fetch(std::span<const std::int64_t> /*indices*/) { return 0; }
};

void cap_address_space(std::size_t more_bytes) {
  std::size_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages;
  const rlim_t cap = pages * ::getpagesize() + more_bytes;
  const rlimit limit{cap, cap};
  ASSERT_EQ(::setrlimit(RLIMIT_AS, &limit), 0);
}

class LargeState : public Faults {
 protected:
  [[nodiscard]] bool has_begun_a_save() const {
    std::error_code moved;
    for (fs::recursive_directory_iterator at(directory, moved), end; at != end;
         at.increment(moved)) {
      if (at->path().filename() == "states.bin") return true;
    }
    return false;
  }

  /// Saves after every step, and is stopped in the third, while a save is under way.
  void expect_a_saved_stop(const std::function<void()>& apply_cap) {
    const Trainer trainer = [&](Job& job) {
      apply_cap();
      std::vector<char> state(kStateBytes, 1);
      const auto saved = job.track("state", state);
      Gradients gradients(job, 1);
      Blank blank;
      DataLoader loader(job, "train", blank, {.batch_size = 1});
      for (auto& step : loader) {
        if (step.reduce(gradients)) ++state.back();
        if (step.number() != 3) continue;
        // The stop's save would replace one that has yet to begin.
        EXPECT_TRUE(eventually([&] { return has_begun_a_save(); }));
        std::raise(SIGTERM);
      }
    };
    ASSERT_TRUE(start(1, trainer, {{"LIMBER_CHECKPOINT_EVERY_STEPS", "1"}})
                    .all_exit_with(exit_code::kStopped));
    EXPECT_EQ(saved_step(), 3);
    EXPECT_GE(checkpoints().size(), 2);
    EXPECT_TRUE(start(1, [](Job& job) {
                  std::vector<char> state;
                  const auto saved = job.track("state", state);
                  EXPECT_EQ(state.size(), kStateBytes);
                  EXPECT_EQ(state.back(), 4);
                }).all_exit_with(0));
    for (const fs::path& checkpoint : checkpoints()) fs::remove_all(checkpoint);
  }
};

TEST_F(LargeState, IsSavedUnderACapWithRoomForOneCopyOrNone) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer's own memory would count";
#endif
  for (const std::size_t bytes : {kStateBytes * 5 / 2, kStateBytes * 3 / 2}) {
    const auto cap = ControlGroup::with_memory(bytes);
    if (!cap.works()) GTEST_SKIP() << "needs root, and control groups that cap memory";
    expect_a_saved_stop([&] { cap.enter(); });
  }
}

TEST_F(LargeState, IsSavedWithNoAddressSpaceForACopy) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer's allocator ends the process at a limit on address space";
#endif
  expect_a_saved_stop([] { cap_address_space(kStateBytes * 7 / 4); });
}

TEST_F(LargeState, IsHeldOnlyOnceMoreWhileARerunIsUndone) {
#if defined(__SANITIZE_ADDRESS__) || defined(__SANITIZE_THREAD__)
  GTEST_SKIP() << "a sanitizer's own memory would count";
#endif
  const Trainer trainer = [](Job& job) {
    std::vector<char> state(kStateBytes);
    const auto saved = job.track("state", state);
    Gradients gradients(job, 1);
    Blank blank;
    DataLoader loader(job, "train", blank, {.batch_size = 1});
    for ([[maybe_unused]] const int epoch : job.epochs(1)) {
      ++state.back();
      for (auto& step : loader) {
        if (step.reduce(gradients) && step.number() == 3) job.request_stop();
      }
    }
    EXPECT_EQ(state.back(), 1);
    rusage usage{};
    ::getrusage(RUSAGE_SELF, &usage);
    EXPECT_LT(usage.ru_maxrss << 10, kStateBytes * 5 / 2);
  };
  ASSERT_TRUE(start(1, trainer).all_exit_with(exit_code::kStopped));
  EXPECT_TRUE(start(1, trainer).all_exit_with(0));
}

// A state that takes too long to serialise to be copied at every mark.
Trainer swapping(const std::function<void(Job&)>& in_evaluation) {
  return [=](Job& job) {
    int weight = 0;
    const std::string ballast(8 * kMiB, 'x');
    const auto save = [&](std::ostream& out) {
      std::this_thread::sleep_for(std::chrono::milliseconds(60));
      out << weight << ' ' << ballast;
    };
    const auto saved = job.track("model", save, [&](std::istream& in) { (in >> weight).seekg(0); });
    Gradients gradients(job, 1);
    Blank blank;
    DataLoader loader(job, "train", blank, {.batch_size = 4});
    EvalLoader held_out(job, "held out", blank, {.local_batch_size = 1});
    for (const int epoch : job.epochs(3)) {
      for (auto& step : loader) weight += step.reduce(gradients) ? 1 : 0;
      weight = -weight;
      for ([[maybe_unused]] auto& step : held_out) {
        if (epoch == 1) in_evaluation(job);
      }
      weight = -weight;
    }
    job.log("weight {}", weight);
    for ([[maybe_unused]] auto& step : held_out) in_evaluation(job);
  };
}

TEST_F(LargeState, MakesAStopInAnEvaluationWaitForTheNextMark) {
  Cluster stopped = start(2, swapping([](Job& job) { job.request_stop(); }));
  ASSERT_TRUE(stopped.all_exit_with(exit_code::kStopped));
  EXPECT_THAT(stopped[0].err(), HasSubstr("the stop waits for the next epoch or pass"));
  Cluster resumed = start(2, swapping([](Job& /*job*/) {}));
  ASSERT_TRUE(resumed.all_exit_with(0));
  EXPECT_EQ(resumed[0].out(), "weight 6\n");
  // After the last loop no mark will come, and none is needed.
  EXPECT_TRUE(
      start(1, swapping([](Job& job) { job.request_stop(); })).all_exit_with(exit_code::kStopped));
}

TEST_F(LargeState, MakesARescueInAnEvaluationWarn) {
  Cluster killed = start(3, swapping([](Job& job) {
                           if (job.rank() == 0) die();
                         }));
  ASSERT_TRUE(killed.all_exit_with(exit_code::kRestart, 0));
  EXPECT_THAT(killed[2].err(), HasSubstr("step 4 is saved")) << "it waits for rank 1";
  Cluster resumed = start(1, swapping([](Job& /*job*/) {}));
  ASSERT_TRUE(resumed.all_exit_with(0));
  EXPECT_THAT(resumed[0].err(),
              AllOf(HasSubstr("inexact"), HasSubstr(R"("model" had been too large)")));
}

TEST_F(Faults, AStopLeavesAnEndlessEvaluationAfterACommitAndTheResumeWarns) {
  struct Endless : Blank {
    [[nodiscard]] static std::int64_t size() { return std::int64_t{1} << 60; }
  };
  const auto evaluating = [](bool stop) {
    return [=](Job& job) {
      Gradients gradients(job, 1);
      Blank blank;
      Endless endless;
      DataLoader loader(job, "train", blank, {.batch_size = 1});
      EvalLoader held_out(job, "held out", endless, {.local_batch_size = 1});
      for (auto& step : loader) {
        if (!step.reduce(gradients) || !stop) continue;
        step.commit();
        for ([[maybe_unused]] auto& part : held_out) {
          job.request_stop();
          std::this_thread::yield();
        }
      }
    };
  };
  Cluster stopped = start(1, evaluating(true));
  stopped[0].await_output("the stop waits for the next step");
  EXPECT_EQ(saved_step(), 1) << "at once";
  ASSERT_TRUE(stopped.all_exit_with(exit_code::kStopped));
  Cluster resumed = start(1, evaluating(false));
  ASSERT_TRUE(resumed.all_exit_with(0));
  EXPECT_THAT(resumed[0].err(), HasSubstr("inexact: it was taken between step 1 and the next"));
}

}  // namespace
}  // namespace limber::test
