#pragma once

// Learning rates under schedules, and after an edit between launches.

#include "recipes.hpp"

namespace limber::test {

inline void decay(const Recipe& recipe, double factor) {
  for (auto& group : recipe.optimizer->param_groups()) {
    group.options().set_lr(factor * group.options().get_lr());
  }
}

/// Adds the backbone in set-up, or else in epoch 1.
inline Variation with_late_rate(double rate, bool by_index, bool in_set_up, double factor) {
  return [=](Recipe& it) {
    use_sgd(it, *it.head);
    const auto add = [=, &it] {
      it.optimizer->add_param_group(it.backbone->parameters());
      auto& groups = it.optimizer->param_groups();
      (by_index ? groups[1] : groups.back()).options().set_lr(rate);
    };
    if (in_set_up) it.set_up = add;
    it.begin_epoch = [=](int epoch) {
      if (!in_set_up && epoch == 1) add();
    };
    it.before_update = [=, &it](std::int64_t /*step*/) { decay(it, factor); };
  };
}

inline Variation unchecked(const Variation& vary) {
  return [=](Recipe& it) {
    vary(it);
    it.tolerance = 0;
  };
}

TEST_F(TorchCpuRecipe, SetUpDoesNotUndoALateGroupsDecay) {
  expect_exact(with_late_rate(0.02, /*by_index=*/true, /*in_set_up=*/true, 0.9));
}

TEST_F(TorchCpuRecipe, ALateGroupsEditedRateIsReported) {
  for (int way = 0; way < 8; ++way) {
    SCOPED_TRACE(way);
    const auto at = [=](double rate) {
      return unchecked(with_late_rate(rate, way % 2 == 0, way % 4 < 2, way < 4 ? 1 : 0.95));
    };
    launch(1, at(0.02), 5);
    launch(1, at(0.02), 6);
    EXPECT_EQ(count_of(launch(1, at(0.004), 0, true),
                       "group 1: the learning rate in the code was 0.02 and is now 0.004"),
              1);
  }
}

TEST_F(TorchCpuRecipe, ALateGroupsWarningEndsOnceItsRateIsSet) {
  launch(1, with_late_rate(0.02, true, true, 0.95), 5);
  const auto edited = unchecked([](Recipe& it) {
    with_late_rate(0.004, true, true, 0.95)(it);
    it.begin_epoch = [&](int epoch) {
      if (epoch == 2) options_of(it, 1).set_lr(0.004);
    };
  });
  EXPECT_THAT(launch(1, edited, 10, true), HasSubstr("if (epoch == N)"));
  launch(1, edited);
}

TEST_F(TorchCpuRecipe, AScheduleThatIsComputedFromAnEditedRateCausesNoWarning) {
  const auto cosine = [](double base) {
    return unchecked([=](Recipe& it) {
      use_sgd(it, *it.net, base);
      it.before_update = [=, &it](std::int64_t step) {
        options_of(it).set_lr(base * std::cos(static_cast<double>(step) / 12));
      };
    });
  };
  launch(1, cosine(0.08), 6);
  launch(1, cosine(0.02), 10);
  launch(1, cosine(0.02));
}

TEST_F(TorchCpuRecipe, ADecayBeforeTheFirstUpdateDoesNotHideAnEditedRate) {
  for (const bool each_step : {false, true}) {
    const auto from = [=](double rate) {
      return unchecked([=](Recipe& it) {
        use_sgd(it, *it.net, rate);
        it.begin_epoch = [&](int /*epoch*/) { decay(it, 0.5); };
        it.before_update = [=, &it](std::int64_t /*step*/) { decay(it, each_step ? 0.95 : 1); };
      });
    };
    launch(1, from(0.08), 8);
    EXPECT_EQ(count_of(launch(1, from(0.04), 0, true), "was 0.08 and is now 0.04"), 1);
  }
}

}  // namespace limber::test
