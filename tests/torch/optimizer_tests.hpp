#pragma once

// Any optimizer is saved and restored, or says why not.

#include <torch/optim/adagrad.h>
#include <torch/optim/lbfgs.h>

#include "awkward_trainers.hpp"
#include "limber/checkpoint/tensor_views.hpp"
#include "own_optimizers.hpp"
#include "recipes.hpp"

namespace limber::test {

using testing::AllOf;
using testing::Not;

TEST_P(TorchRecipe, Adagrad) {
  expect_exact([](Recipe& it) {
    it.use<optim::Adagrad>(
        it.net->parameters(),
        optim::AdagradOptions(0.05).lr_decay(0.1).initial_accumulator_value(0.1));
  });
}

TEST_P(TorchRecipe, AnOptimizerWithStateInItsMembers) {
  expect_exact([](Recipe& it) { it.use<InMembers>(it.net->parameters(), 0.05); });
}

TEST_P(TorchRecipe, AnOptimizerWithEntriesInItsState) {
  expect_exact([](Recipe& it) {
    it.use<InState<Trace>>(it.net->parameters(), 0.05);
    it.thaw(false);
    it.begin_epoch = [&](int epoch) {
      if (epoch == 1) it.thaw(true);
    };
  });
}

TEST_F(TorchCpuRecipe, AnOptimizerWhoseArchiveHoldsAddresses) {
  expect_exact([](Recipe& it) { it.use<LikeLibTorchs>(it.net->parameters(), 0.05); });
  expect_exact([](Recipe& it) {
    it.use<LazyAdam>(it.net->parameters(), optim::AdamOptions(0.02).eps(1e-3));
  });
}

TEST_F(TorchCpuRecipe, SaysWhatAnOptimizerCannotDo) {
  finish(1, [](Job& job) {
    const auto with_lbfgs = [](Recipe& it) { it.use<optim::LBFGS>(it.net->parameters()); };
    EXPECT_THAT([&] { train_recipe(job, with_lbfgs); }, refusal("run it after the loop"));
  });
  finish(1, [](Job& job) {
    const auto own = [](Recipe& it) { it.use<WithClosure>(it.net->parameters(), 0.1); };
    EXPECT_THAT([&] { train_recipe(job, own); }, refusal("WithClosure, whose step computes"));
  });

  Cluster job = start(1, [](Job& own) {
    train_recipe(own, [](Recipe& it) {
      it.use<InState<UnsavedTrace>>(it.net->parameters(), 0.05);
      it.before_update = [](std::int64_t step) { EXPECT_EQ(step, 1); };
    });
  });
  EXPECT_TRUE(job.all_exit_with(exit_code::kBadUsage));
  EXPECT_THAT(job.output(), HasSubstr("UnsavedTrace in state(), which cannot be saved"));
  std::filesystem::remove_all(directory);

  const auto bare = [](Recipe& it) { it.use<Bare>(it.net->parameters()); };
  EXPECT_EQ(count_of(launch(2, bare, 6, true), "Bare saves nothing"), 1);
  launch(1, bare, 0, true);
}

TEST_F(TorchCpuRecipe, EntriesThatNothingSavesAreNotRestartedAtZero) {
  expect_exact([](Recipe& it) { it.use<SavesItsEntries>(it.net->parameters(), 0.05); });

  const auto counter = [](Recipe& it) { it.use<SavesACounter>(it.net->parameters(), 0.05); };
  EXPECT_EQ(count_of(launch(2, counter, 6, true), "SavesACounter saves only scalars"), 1);
  Cluster job = start(1, [&](Job& own) { train_recipe(own, counter); });
  EXPECT_TRUE(job.all_exit_with(exit_code::kFailed));
  EXPECT_THAT(job.output(), HasSubstr("its load did not put them back"));
}

TEST_F(TorchCpuRecipe, ASubclassThatSavesOnlyItsBaseIsNamed) {
  const auto lookahead = [](Recipe& it) {
    it.use<Lookahead>(it.net->parameters(), optim::AdamOptions(0.02).eps(1e-3));
  };
  EXPECT_EQ(count_of(launch(2, lookahead, 0, true), "Lookahead saves only what Adam does"), 1);
}

TEST_F(TorchCpuRecipe, AnotherOptimizerOrAMissingGroupIsRefused) {
  const auto two_groups = [](Recipe& it) {
    use_sgd(it, *it.head);
    add_backbone(it);
  };
  launch(1, two_groups, 6);
  const auto expect_refusal = [&](const Variation& vary, const char* program) {
    Cluster job = start(1, [&](Job& own) { train_recipe(own, vary); });
    EXPECT_TRUE(job.all_exit_with(exit_code::kFailed));
    EXPECT_THAT(job.output(),
                AllOf(HasSubstr("it has SGD with groups of 2, 2 parameters"), HasSubstr(program)));
  };
  expect_refusal([](Recipe& it) { use_sgd(it, *it.head); }, "SGD with groups of 2 parameters");
  expect_refusal([](Recipe& it) { it.use<InMembers>(it.net->parameters(), 0.05); }, "InMembers");
  launch(1, two_groups);
}

// As releases before the present format wrote a Recipe's SGD, with momentum, after a late group.
inline void write_earlier_format(std::uint32_t format, Recipe& it, std::ostream& out) {
  cereal::BinaryOutputArchive archive(out);
  archive(format, std::string("SGD with groups of 2, 2 parameters"), std::uint64_t{0});
  for (const auto& group : it.optimizer->param_groups()) {
    archive(group.options().get_lr() / 2);
    for (const Tensor& parameter : group.params()) {
      archive(true, true, std::uint64_t{parameter.nbytes()});
      archive.saveBinary(parameter.data_ptr(), static_cast<std::streamsize>(parameter.nbytes()));
      if (format == 2) archive(true, 0.5, 2.0);  // a history of its moments
    }
  }
}

struct TorchFormat : TorchCpu, testing::WithParamInterface<std::uint32_t> {};
INSTANTIATE_TEST_SUITE_P(Earlier, TorchFormat, testing::Values(1, 2));

TEST_P(TorchFormat, ResumesTheOptimizer) {
  const auto earlier_release = [](Job& job) {
    Recipe it;
    use_sgd(it, *it.head);
    add_backbone(it);
    TensorViews views;
    for (const auto& item : it.net->named_parameters()) {
      views.add(item.key(), std::span(item->data_ptr<float>(), item->numel()), item->sizes().vec());
    }
    const Tracked module = job.track("net", views);
    const Tracked optimizer = job.track(
        "net.optimizer", [&](std::ostream& out) { write_earlier_format(GetParam(), it, out); },
        [](std::istream& /*in*/) {});
    for ([[maybe_unused]] const int epoch : job.epochs(1)) continue;
  };
  ASSERT_TRUE(start(1, earlier_release).all_exit_with(0));
  Cluster job = start(2, [](Job& own) {
    Recipe it;
    use_sgd(it, *it.head);
    const TorchModel model(own, "net", *it.net, *it.optimizer);
    add_backbone(it);
    for ([[maybe_unused]] const int epoch : own.epochs(2)) continue;
    EXPECT_EQ(options_of(it, 0).get_lr(), 0.025);
    EXPECT_EQ(options_of(it, 1).get_lr(), 0.01);
    for (const Tensor& parameter : it.net->parameters()) {
      const auto& state = *it.optimizer->state().at(parameter.unsafeGetTensorImpl());
      EXPECT_TRUE(
          static_cast<const optim::SGDParamState&>(state).momentum_buffer().equal(parameter));
    }
  });
  EXPECT_TRUE(job.all_exit_with(0));
  EXPECT_THAT(job.output(), AllOf(HasSubstr("saved learning rate, 0.025; if the code's 0.05"),
                                  Not(HasSubstr("warn"))));
}

}  // namespace limber::test
