// Each recipe does what it says, and ends with the same bits when it is preempted again and again.

#include "docs/recipes.hpp"

#include <algorithm>
#include <cmath>
#include <set>

#include "runtime/fixture.hpp"

namespace limber::test {
namespace {

using recipes::Recipes;
using recipes::WithOwnLoaders;
using testing::DoubleNear;

class Recipe : public JobTest {
 protected:
  /// Leaves the unbroken run's output.
  template <class Book>
  void cook(void (Book::*recipe)(), const Environment& environment = {}) {
    const auto preempted_in = [recipe](int fetch) {
      return [recipe, fetch](Job& job) {
        recipes::Data::fetches_left = job.rank() == 1 ? fetch : 0;
        Book book{{job}};
        (book.*recipe)();
      };
    };
    // An epoch has 8 fetches, so the signals come in every part of it, the evaluation too.
    start_another_job();
    int stops = 0;
    std::set<std::string> lines;
    for (bool done = false; !done; ++stops) {
      ASSERT_LT(stops, 100);
      done = launch(2, 0, preempted_in(3 + stops % 3), environment);
      ASSERT_TRUE(done || !printed_after("stopped after step").empty()) << output;
      // A launch may have only the last evaluation left.
      EXPECT_THAT(printed_after("warning: "), testing::Each(HasSubstr("trained nothing")));
      for (const std::string& line : printed_after("loss ")) lines.insert(line);
    }
    EXPECT_GE(stops, 5);
    const auto ending = std::pair(printed_after("line "), printed_after("score "));

    start_another_job();
    ASSERT_TRUE(launch(2, 0, preempted_in(0), environment));
    EXPECT_THAT(ending.first, Not(testing::IsEmpty()));
    EXPECT_EQ(std::pair(printed_after("line "), printed_after("score ")), ending);
    const auto losses = printed_after("loss ");
    EXPECT_EQ(std::set(losses.begin(), losses.end()), lines);
  }

  [[nodiscard]] std::vector<double> numbers(const std::string& label) const {
    std::vector<double> values;
    for (const std::string& text : printed_after(label)) values.push_back(std::stod(text));
    return values;
  }
};

TEST_F(Recipe, AveragedWeightsAreEvaluatedButNotTrained) {
  cook(&Recipes::averaged_weights);
  const std::vector<std::string> lines = printed_after("line ");
  EXPECT_NEAR(numbers("line ").at(1), 2, 0.2);
  start_another_job();
  ASSERT_TRUE(launch(2, 0, [](Job& job) {
    Recipes plain{{job}};
    for ([[maybe_unused]] const int epoch : job.epochs(8)) plain.train(plain.loader, 0.6);
    plain.report(plain.line);
  }));
  EXPECT_THAT(lines, ElementsAre(printed_after("line ").at(0), Not(lines.at(0))));
}

TEST_F(Recipe, TheBestModelIsKeptThoughLaterOnesAreWorse) {
  cook(&Recipes::best_model);
  const std::vector<double> losses = numbers(": loss ");
  EXPECT_THAT(numbers("kept loss "), ElementsAre(std::ranges::min(losses)));
  EXPECT_GT(losses.back(), std::ranges::min(losses));
}

TEST_F(Recipe, EarlyStoppingEndsThreeEpochsAfterTheBest) {
  cook(&Recipes::early_stopping);
  const std::vector<double> losses = numbers(": loss ");
  EXPECT_EQ(losses.end() - std::ranges::min_element(losses), 4);
}

TEST_F(Recipe, APlateauHalvesTheRateOnce) {
  cook(&Recipes::plateau_schedule);
  int plateaus = 0;
  double best = INFINITY;
  for (const double loss : numbers(": loss ")) {
    plateaus += loss > 0.99 * std::exchange(best, std::min(best, loss)) ? 1 : 0;
  }
  EXPECT_GT(plateaus, 0);
  EXPECT_THAT(numbers("last rate "), ElementsAre(std::ldexp(0.6, -plateaus)));
}

TEST_F(Recipe, EachFoldTrainsAModelOfItsOwnEquallyLong) {
  cook(&WithOwnLoaders::k_folds);
  EXPECT_EQ(saved().step, 3 * 2 * 4);
  // Eight small steps from zero leave about 1, and a model that went on would reach 0.3.
  EXPECT_THAT(numbers("score "),
              testing::AllOf(testing::SizeIs(3), testing::Each(DoubleNear(1.1, 0.4))));
}

TEST_F(Recipe, FineTuningStartsFromTheOtherJobAndThawsLater) {
  ASSERT_TRUE(launch(1, 0, [](Job& job) { WithOwnLoaders{{job}}.step_budget(); }));
  const double pretrained = numbers("line ").at(0);
  cook(&Recipes::fine_tuning, {{"LIMBER_INIT_FROM", directory()}, {"LIMBER_INIT_STATES", "line"}});
  EXPECT_NEAR(pretrained, 2, 0.2);
  EXPECT_THAT(numbers("slope "),
              ElementsAre(pretrained, pretrained, Not(pretrained), Not(pretrained)));
}

TEST_F(Recipe, ABudgetIsThatManyStepsWithAnEvaluationEveryFew) {
  cook(&WithOwnLoaders::step_budget);
  EXPECT_EQ(saved().step, 30);
  for (int step = 5; step <= 30; step += 5) {
    EXPECT_THAT(output, HasSubstr(fmt::format("step {}, {:.0f}%: loss", step, step / 0.3)));
  }
  EXPECT_LT(numbers(": loss ").back(), 0.15);
}

TEST_F(Recipe, UnequalRolloutsGiveOneMeanWhetherTheyAreGatheredOrWeighted) {
  cook(&WithOwnLoaders::gathered_rollouts);
  const double gathered = numbers("line ").at(0);
  cook(&WithOwnLoaders::weighted_rollouts);
  EXPECT_GT(gathered, 1);
  EXPECT_THAT(numbers("line "), ElementsAre(DoubleNear(gathered, 1e-5)));
}

}  // namespace
}  // namespace limber::test
