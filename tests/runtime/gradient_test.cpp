#include <cmath>
#include <random>

#include "batch/noise.hpp"
#include "runtime/fixture.hpp"

namespace limber::test {
namespace {

constexpr std::size_t kSize = 70;

double sample_gradient(std::int64_t index, std::size_t element) {
  return std::sin(static_cast<double>(index * 7 + element * 3));
}

double tokens_of(std::int64_t index) {
  return static_cast<double>(index % 5);
}

using FullBatch = JobTest;

TEST_F(FullBatch, EverySplitGivesItsGradient) {
  for (const int replicas : {1, 2, 3, 5}) {
    EXPECT_TRUE(launch(replicas, 0, [](Job& job) {
      const Indices data{2 * 24 + 7};  // the last step is short
      Gradients gradients(job, kSize);
      for (const std::int64_t cap : {1, 2, 5, 7, 24}) {
        for (const bool by_tokens : {false, true}) {
          const auto weight_of = [&](std::int64_t index) {
            return by_tokens ? tokens_of(index) : 1;
          };
          const auto mean = [&](std::int64_t first, std::int64_t count, std::size_t element) {
            double sum = 0;
            double weight = 0;
            for (std::int64_t index = first; index < first + count; ++index) {
              sum += weight_of(index) * sample_gradient(index, element);
              weight += weight_of(index);
            }
            return std::pair(sum / weight, weight);  // NaN if there are no tokens
          };
          DataLoader train(job, fmt::format("{} {} {}", job.replicas(), cap, by_tokens), data,
                           {.batch_size = 24, .max_local_batch_size = cap, .shuffle = false});
          std::int64_t first = 0;
          for (auto& step : train) {
            EXPECT_LE(step.size(), cap);
            if (by_tokens) step.set_weight(mean(step.indices()[0], step.size(), 0).second);
            for (std::size_t i = 0; i < kSize; ++i) {
              gradients.span()[i] =
                  static_cast<float>(mean(step.indices()[0], step.size(), i).first);
            }
            if (!step.reduce(gradients)) continue;
            for (std::size_t i = 0; i < kSize; ++i) {
              ASSERT_NEAR(gradients.span()[i], mean(first, step.batch_size(), i).first, 1e-6);
            }
            first += step.batch_size();
          }
          EXPECT_EQ(first, data.size());
        }
      }
    }));
  }
}

struct NoiseCase {
  const char* name;
  int replicas;
  std::int64_t cap;
  double tokens_per_sample;

  friend std::ostream& operator<<(std::ostream& out, const NoiseCase& each) {
    return out << each.name;
  }
};

class NoiseScale : public JobTest, public testing::WithParamInterface<NoiseCase> {};
INSTANTIATE_TEST_SUITE_P(Splits, NoiseScale,
                         testing::Values(NoiseCase{"OneReplicaAlone", 1, 8, 0},
                                         NoiseCase{"UnequalAccumulation", 1, 3, 0},
                                         NoiseCase{"UnequalReplicas", 3, 8, 0},
                                         NoiseCase{"PaddedReplicas", 5, 1, 0},
                                         NoiseCase{"VeryUnequalTokens", 2, 8, 10}));

// Each sample's gradient is the true one, of squared norm 40, plus noise of total variance 160.
TEST_P(NoiseScale, IsEstimatedWithoutBiasAndGivesAdaScalesGain) {
  const NoiseCase how = GetParam();
  ASSERT_TRUE(launch(how.replicas, 0, [&](Job& job) {
    constexpr std::size_t kElements = 160;
    const Indices data{7 * (how.replicas == 1 && how.cap == 8 ? 2000 : 400)};
    DataLoader train(job, "train", data,
                     {.batch_size = 7, .max_local_batch_size = how.cap, .reference_batch_size = 2});
    Gradients gradients(job, kElements);
    double factor = 0;
    for (auto& step : train) {
      auto samples = static_cast<double>(step.size());
      if (how.tokens_per_sample > 0) {
        samples = job.rank() == 0 ? 6.3 : 0.7;  // in tokens, one rank has nine tenths
        step.set_weight(samples * how.tokens_per_sample);
      }
      std::mt19937_64 random(step.seed());
      std::normal_distribution<float> noise(0.5, static_cast<float>(1 / std::sqrt(samples)));
      for (float& element : gradients.span()) element = noise(random);
      if (step.reduce(gradients)) factor = step.lr_factor();
    }
    EXPECT_NEAR(factor, (80.0 + 40) / (80 / 3.5 + 40), 0.06);
    EXPECT_NEAR(job.progress() / static_cast<double>(job.steps()), factor, 0.06);
  }));
  const LoaderRecord loader = saved().loaders.at("train");
  EXPECT_NEAR(loader.grad_sqr(), 40, 2);
  EXPECT_NEAR(loader.grad_var(), 160 / 2.0, 3);
}

TEST(NoiseEstimate, IsClampedAtZeroAfterSmoothingAndIgnoresOverflow) {
  NoiseRecord noise;
  observe_noise(noise, {.weight = 4, .mean_sqr = 1, .scatter = 12, .parts = 2}, 4, 1);
  EXPECT_EQ(noise.grad_sqr_sum, -2);
  EXPECT_EQ(noise.grad_sqr(), 0);
  EXPECT_EQ(noise.grad_var(4), 3);
  observe_noise(noise, {.weight = 4, .mean_sqr = 1e50, .scatter = NAN, .parts = 2}, 4, 1);
  EXPECT_EQ(noise.observations, 1);
}

TEST(ScalingRules, FollowTheirFormulas) {
  const ScalingInput step{.scale = 16, .gain = 9, .progress = 391};
  EXPECT_EQ(scaling::adascale()(step), 9);
  EXPECT_EQ(scaling::adascale_sqrt()(step), 3);
  EXPECT_EQ(scaling::adam()(step), 3);
  EXPECT_EQ(scaling::linear()(step), 16);
  EXPECT_EQ(scaling::square_root()(step), 4);
  EXPECT_EQ(scaling::legw(100)(step), 1);
  EXPECT_EQ(scaling::legw(10)(step), 4);
  EXPECT_THROW(scaling::legw(0), UsageError);
}

using Scaling = JobTest;

TEST_F(Scaling, AUsersRuleSeesEachStepsScaleAndProgress) {
  EXPECT_TRUE(launch(1, 0, [](Job& job) {
    const Indices data{10};
    DataLoader train(job, "train", data, {.batch_size = 4, .scaling = [](const ScalingInput& in) {
                                            return in.scale + 10 * in.progress;
                                          }});
    Gradients gradients(job, 1);
    std::vector<double> factors;
    train_pass(train, gradients, [&](Step& step) { factors.push_back(step.lr_factor()); });
    EXPECT_THAT(factors, ElementsAre(1, 11, 20.5));
  }));
}

}  // namespace
}  // namespace limber::test
