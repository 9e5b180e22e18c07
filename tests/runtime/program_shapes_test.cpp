// Programs other than one loop over one loader either resume exactly or are refused.

#include "runtime/fixture.hpp"

namespace limber::test {
namespace {

const Indices kData{40};
const LoaderOptions kTenSteps{.batch_size = 4, .shuffle = false};

// A job's parts, with a pass that stops the first launch after a given step.
struct Parts {
  explicit Parts(Job& of, std::int64_t stop = 0) : job(of), stop_after(stop) {}

  template <class Loader>
  void pass(Loader& loader) {
    train_pass(loader, gradients, [this](Step& step) {
      if (step.number() == stop_after) job.request_stop();
    });
  }
  void pass() { pass(train); }
  void epochs(int count) {
    for ([[maybe_unused]] const int epoch : job.epochs(count)) pass();
  }

  Job& job;
  std::int64_t stop_after;
  Gradients gradients{job, 1};
  DataLoader<const Indices> train{job, "train", kData, kTenSteps};
};

using Shapes = JobTest;

TEST_F(Shapes, TwoLoopsCountEpochsTogetherAndResumeInTheSecond) {
  const auto trainer = [](Job& job) {
    Parts parts(job, 34);
    parts.epochs(2);
    for (const int epoch : job.epochs(5)) {
      parts.pass();
      job.log("> {} {:.2f}", epoch, job.fraction_done());
    }
  };
  ASSERT_TRUE(launch(2, 143, trainer));
  EXPECT_THAT(printed_after("> "), ElementsAre("2 0.60"));
  ASSERT_TRUE(launch(1, 0, trainer));
  EXPECT_THAT(printed_after("> "), ElementsAre("3 0.80", "4 1.00"));
  EXPECT_EQ(saved().samples, 200);
}

TEST_F(Shapes, ALaunchThatSkipsALoopIsRefusedButOneThatOnlyReadsIsNot) {
  const auto trainer = [](Job& job) {
    Parts parts(job, 14);
    if (!job.resumed()) parts.epochs(1);
    parts.epochs(5);
  };
  ASSERT_TRUE(launch(1, 143, trainer));
  EXPECT_TRUE(launch(1, 2, trainer));
  EXPECT_THAT(output, HasSubstr("every launch must reach the same loops"));
  EXPECT_TRUE(launch(1, 0, [](Job&) {}));
}

TEST_F(Shapes, ALaunchThatSkipsAPassIsWarned) {
  const auto trainer = [](Job& job) {
    Parts parts(job, 4);
    if (!job.resumed()) parts.pass();
    parts.epochs(1);
  };
  ASSERT_TRUE(launch(1, 143, trainer));
  EXPECT_TRUE(launch(1, 0, trainer));
  EXPECT_THAT(output, HasSubstr("1 more passes of loader \"train\""));
}

TEST_F(Shapes, ThoseThatCouldNotResumeAreRefusedAtOnce) {
  const std::map<std::string, std::function<void(Job&, Parts&)>> shapes = {
      {"a pass of loader \"train\" cannot be inside job.once(\"warm\")",
       [](Job& job, Parts& parts) { job.once("warm", [&] { parts.pass(); }); }},
      {"epochs cannot be inside job.once",
       [](Job& job, Parts& parts) { job.once("warm", [&] { parts.epochs(1); }); }},
      {"before that of loader \"outer\" ended",
       [](Job& job, Parts& parts) {
         DataLoader outer(job, "outer", kData, kTenSteps);
         train_pass(outer, parts.gradients, [&](Step& step) { step.commit(), parts.pass(); });
       }},
      {"step.commit is not for a StepDriver",
       [](Job& job, Parts& parts) {
         StepDriver driver(job, "stream", kTenSteps);
         auto batches = driver.micro_batches(driver.begin_step().value());
         train_pass(batches, parts.gradients, [](Step& step) { step.commit(); });
       }},
      {"no nearer its end",
       [](Job& job, Parts& parts) {
         for ([[maybe_unused]] const int epoch : job.effective_epochs(1)) {
           for (auto& step : parts.train) step.set_weight(0), (void)step.reduce(parts.gradients);
         }
       }},
  };
  for (const auto& shape : shapes) {
    start_another_job();
    EXPECT_TRUE(launch(1, 2, [&](Job& job) {
      Parts parts(job);
      shape.second(job, parts);
    }));
    EXPECT_THAT(output, HasSubstr(shape.first));
  }
}

struct FailsOnce {
  [[nodiscard]] static std::int64_t size() { return 40; }
  int fetch(std::span<const std::int64_t> indices) {
    if (indices[0] == 20 && std::exchange(armed, false)) throw std::runtime_error("a bad read");
    return 0;
  }

  bool armed;
};

TEST_F(Shapes, ALoopLeftByAnExceptionGoesOnWhereItWas) {
  const auto trainer = [](Job& job) {
    Parts parts(job, 14);
    FailsOnce data{.armed = !job.resumed()};
    DataLoader flaky(job, "flaky", data, kTenSteps);
    for (bool done = false; !done;) {
      try {
        for ([[maybe_unused]] const int epoch : job.epochs(5)) parts.pass(flaky);
        done = true;
      } catch (const std::runtime_error& error) {
        job.log("> {}", error.what());
      }
    }
  };
  ASSERT_TRUE(launch(1, 143, trainer));
  EXPECT_THAT(printed_after("> "), ElementsAre("a bad read"));
  ASSERT_TRUE(launch(1, 0, trainer));
  EXPECT_EQ(saved().epoch, 5);
  EXPECT_EQ(saved().samples, 200);
}

TEST_F(Shapes, AStateTrackedBeyondTheStopIsNew) {
  for (const int stop_after : {0, 10}) {
    start_another_job();
    const auto trainer = [stop_after](Job& job) {
      Parts parts(job, stop_after);
      EvalLoader baseline(job, "baseline", kData, {.local_batch_size = 40});
      for ([[maybe_unused]] auto& step : baseline) {
        if (stop_after == 0 && !job.resumed()) job.request_stop();
      }
      int late = 0;
      if (stop_after > 0) parts.pass();
      const auto tracked = job.track("late", late);
      parts.epochs(1);
    };
    ASSERT_TRUE(launch(1, 143, trainer));
    EXPECT_TRUE(launch(2, 0, trainer));
  }
}

TEST_F(Shapes, OnceAfterTrainingRunsOnceAndKeepsAModelWhoseHandleHasEnded) {
  const auto trainer = [](Job& job) {
    {
      Parts parts(job);
      int updates = 0;
      const auto tracked = job.track("updates", updates);
      train_pass(parts.train, parts.gradients, [&](Step&) { ++updates; });
      job.log("> {} updates", updates);
    }
    job.once("export", [&] { job.log("> export"); });
    job.once("notify", [] {});
  };
  ASSERT_TRUE(launch(2, 0, trainer));
  EXPECT_THAT(printed_after("> "), ElementsAre("10 updates", "export"));
  ASSERT_TRUE(launch(2, 0, trainer));
  EXPECT_THAT(printed_after("> "), ElementsAre("10 updates"));
}

TEST_F(Shapes, OnlyALoopsOwnLoadersMakeUpItsEpoch) {
  const Indices large{400};
  ASSERT_TRUE(launch(1, 0, [&](Job& job) {
    Parts parts(job);
    DataLoader warm_up(job, "warm-up", large, kTenSteps);
    DataLoader second(job, "second", kData, kTenSteps);
    parts.pass(warm_up);
    for ([[maybe_unused]] const int epoch : job.effective_epochs(2)) {
      parts.pass();
      job.log("> {:.2f}", job.fraction_done());
      parts.pass(second);
    }
  }));
  EXPECT_THAT(printed_after("> "), ElementsAre("0.25", "0.75"));
  EXPECT_EQ(saved().samples, 400 + 4 * 40);
}

TEST_F(Shapes, AStreamThatNeverEndsItsPassIsToldWhatIsUnsaved) {
  ASSERT_TRUE(launch(1, 0, [](Job& job) {
    Gradients gradients(job, 1);
    StepDriver driver(job, "stream", kTenSteps);
    for (int step = 0; step < 3; ++step) {
      auto batches = driver.micro_batches(driver.begin_step().value());
      train_pass(batches, gradients);
    }
  }));
  EXPECT_THAT(output, HasSubstr("steps 1 to 3 are not saved"));
}

TEST_F(Shapes, AChangedReferenceBatchIsPointedOut) {
  ASSERT_TRUE(launch(1, 0, [](Job& job) { Parts(job).epochs(1); }));
  ASSERT_TRUE(launch(1, 0, [](Job& job) { DataLoader(job, "train", kData, {.batch_size = 8}); }));
  EXPECT_THAT(output, HasSubstr("the reference batch was 4 and is now 8"));
}

}  // namespace
}  // namespace limber::test
