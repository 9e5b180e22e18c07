// Curves that are means over the global batch.

#include <cmath>
#include <numeric>

#include "limber/metrics/internal/history.hpp"
#include "telemetry/fixture.hpp"

namespace limber::test {
namespace {

using testing::DoubleEq;
using testing::Pair;
using Curve = std::vector<std::pair<std::int64_t, double>>;

class StepScalar : public JobTest {
 protected:
  [[nodiscard]] Curve curve(const std::string& name) const {
    std::vector<std::string> notes;
    Curve found;
    for (const LaunchHistory& launch : read_history(directory(), notes)) {
      for (const Point& point : launch.points) {
        const auto scalar = point.scalars.find(name);
        if (scalar != point.scalars.end())
          found.emplace_back(scalar->second.step, scalar->second.value);
      }
    }
    return found;
  }

  static Environment every(int steps) {
    return {{"LIMBER_METRICS_EVERY_STEPS", std::to_string(steps)}};
  }
};

/// Steps of 7 samples in order, and a last one of 1. Its curve is the mean of their indices.
Trainer mean_index(std::int64_t steps, std::int64_t stop_at = 0) {
  return [=](Job& job) {
    const Indices data{7 * steps + 1};
    DataLoader train(job, "train", data,
                     {.batch_size = 7, .max_local_batch_size = 2, .shuffle = false});
    Gradients gradients(job, 1);
    for (auto& step : train) {
      const double sum = std::accumulate(step.indices().begin(), step.indices().end(), 0.0);
      std::ignore = step.reduce(gradients);
      step.scalar("index", step.is_padding() ? NAN : sum / static_cast<double>(step.size()));
      if (job.rank() == 2 && step.number() == 2) step.scalar("of one rank", 5);
      if (step.number() == stop_at) job.request_stop();
    }
  };
}

TEST_F(StepScalar, IsTheMeanOfEachStepHoweverItIsSplitOrStopped) {
  ASSERT_TRUE(launch(3, 143, mean_index(400, 150), every(1)));
  ASSERT_TRUE(launch(1, 143, mean_index(400, 160), every(1)));
  ASSERT_TRUE(launch(2, 0, mean_index(400), every(1)));
  Curve right;
  for (int step = 1; step <= 400; ++step) right.emplace_back(step, 7 * step - 4);
  right.emplace_back(401, 2800);
  EXPECT_EQ(curve("index"), right);
  EXPECT_THAT(curve("of one rank"), ElementsAre(Pair(2, 5)));
}

TEST_F(StepScalar, AveragesTheStepsBetweenPoints) {
  ASSERT_TRUE(launch(3, 0, mean_index(9), every(4)));
  EXPECT_THAT(curve("index"), ElementsAre(Pair(4, 13.5), Pair(8, 41.5), Pair(10, 61)));
  EXPECT_THAT(curve("of one rank"), ElementsAre(Pair(2, 5)));

  start_another_job();
  ASSERT_TRUE(launch(2, 0, mean_index(300)));
  double sum = 0;
  std::int64_t last = 0;
  for (const auto& [step, mean] : curve("index")) {
    sum += mean * static_cast<double>(step - std::exchange(last, step));
  }
  EXPECT_NEAR(sum, 7 * 300 * 301 / 2.0 - 4 * 300 + 2100, 1e-6);
}

TEST_F(StepScalar, WeighsAsTheGradientAndForgetsAStepThatWasLeft) {
  const Trainer trainer = [](Job& job) {
    const Indices data{2};
    DataLoader train(job, "train", data, {.batch_size = 2});
    Gradients gradients(job, 1);
    for (auto& step : train) {
      step.scalar("loss", 1000);
      break;
    }
    for (auto& step : train) {
      step.scalar("loss", job.rank() == 0 ? 1 : 11);
      step.set_weight(job.rank() == 0 ? 9 : 1);
      EXPECT_THROW(step.scalar("limber/gain", 1), UsageError);
      std::ignore = step.reduce(gradients);
      step.commit();
      EXPECT_THROW(step.scalar("loss", 1), UsageError);
    }
  };
  ASSERT_TRUE(launch(2, 0, trainer));
  EXPECT_THAT(curve("loss"), ElementsAre(Pair(1, DoubleEq(2))));
}

}  // namespace
}  // namespace limber::test
