#pragma once

// What a trainer changes on the way or between launches: groups, freezing, rates and options.

#include <torch/optim/adagrad.h>

#include <set>

#include "own_optimizers.hpp"
#include "recipes.hpp"

namespace limber::test {

TEST_P(TorchRecipe, AGroupAddedInOneEpoch) {
  expect_exact([](Recipe& it) {
    use_sgd(it, *it.head);
    it.begin_epoch = [&](int epoch) {
      if (epoch == 1) add_backbone(it);
      if (epoch >= 1) options_of(it, 1).set_lr(0.9 * options_of(it, 1).get_lr());
    };
  });
}

TEST_F(TorchCpuRecipe, AGroupAddedAtAnyOtherTime) {
  const std::vector<Variation> ways{[](Recipe& it) { it.set_up = [&] { add_backbone(it); }; },
                                    [](Recipe& it) {
                                      it.begin_epoch = [&](int epoch) {
                                        if (epoch >= 1 && groups_of(it) == 1) add_backbone(it);
                                      };
                                    },
                                    [](Recipe& it) {
                                      it.begin_epoch = [&](int epoch) {
                                        if (epoch == 1) it.once([&] { add_backbone(it); });
                                      };
                                    },
                                    [](Recipe& it) {  // in each of the step's micro-batches
                                      it.before_forward = [&](std::int64_t step) {
                                        if (step == 3) add_backbone(it);
                                      };
                                    }};
  for (const Variation& way : ways) {
    SCOPED_TRACE(&way - ways.data());
    expect_exact([&](Recipe& it) {
      use_sgd(it, *it.head);
      way(it);
    });
  }
}

TEST_F(TorchCpuRecipe, AGroupAddedToAdagradTrains) {
  expect_exact([](Recipe& it) {
    // LibTorch's takes no late group, so there it is frozen until then.
    it.use<optim::Adagrad>(it.is_plain ? it.net->parameters() : it.head->parameters(),
                           optim::AdagradOptions(0.05).initial_accumulator_value(0.1));
    it.thaw(false);
    it.begin_epoch = [&](int epoch) {
      if (epoch != 1) return;
      it.thaw(true);
      if (!it.is_plain) it.optimizer->add_param_group(it.backbone->parameters());
    };
  });
}

// Its parameter is not the module's, and its options cannot be read.
TEST_F(TorchCpuRecipe, AGroupThatOnlyTheProgramCanAddIsAwaited) {
  const auto adding_until = [](int last_epoch) {
    return [=](Recipe& it) {
      it.use<InState<Trace>>(it.net->parameters(), 0.05);
      it.loose = torch::zeros(2).requires_grad_();
      it.forward = [&](const Tensor& inputs) {
        return it.net->forward(inputs) + (groups_of(it) > 1 ? it.loose : it.loose.detach());
      };
      it.begin_epoch = [&it, last_epoch](int epoch) {
        if (epoch < 1 || epoch > last_epoch || groups_of(it) > 1) return;
        it.optimizer->add_param_group({{it.loose}, std::make_unique<RateOptions>(0.1)});
      };
    };
  };
  expect_exact(adding_until(Recipe::kEpochs));

  launch(1, adding_until(1), 10);
  Cluster job = start(1, [&](Job& own) { train_recipe(own, adding_until(1)); });
  EXPECT_TRUE(job.all_exit_with(exit_code::kBadUsage));
  EXPECT_THAT(job.output(), HasSubstr("group 1, which this launch has not added"));
  launch(1, adding_until(Recipe::kEpochs));
}

TEST_P(TorchRecipe, ThawingAndFreezingSurviveAResume) {
  expect_exact([](Recipe& it) {
    use_sgd(it, *it.net);
    it.thaw(false);
    it.begin_epoch = [&](int epoch) {
      if (epoch == 1) it.thaw(true);
    };
    it.before_forward = [&](std::int64_t step) {
      if (step == 9) it.head->weight.requires_grad_(false);
    };
  });
}

TEST_F(TorchCpuRecipe, SoDoesWhatSetUpFroze) {
  for (const bool in_once : {false, true}) {
    expect_exact([=](Recipe& it) {
      use_sgd(it, *it.net);
      it.set_up = [&it, in_once] { in_once ? it.once([&] { it.thaw(false); }) : it.thaw(false); };
      it.begin_epoch = [&](int epoch) {
        if (epoch == 1) it.thaw(true);
      };
    });
  }
}

TEST_F(TorchCpuRecipe, SoDoAModulesModeAndAGroupsOtherOptions) {
  expect_exact([](Recipe& it) {
    use_sgd(it, *it.net);
    it.backbone->eval();
    it.forward = [&](const Tensor& inputs) {
      return it.net->forward(it.backbone->is_training() ? inputs : inputs / 2);
    };
    it.begin_epoch = [&](int epoch) {
      if (epoch != 1) return;
      it.backbone->train();
      static_cast<optim::SGDOptions&>(options_of(it)).momentum(0.9);
    };
  });
}

TEST_F(TorchCpu, ARescueInAnEvaluationAfterAStepDoesNotSaveItsMode) {
  const auto trainer = [](Job& job) {
    Recipe it;
    use_sgd(it, *it.net);
    TorchModel model(job, "net", *it.net, *it.optimizer);
    TorchDataset data(Rows(4 * kBatch).stacked());
    DataLoader train(job, "train", data, {.batch_size = kBatch});
    for (auto& step : train) {
      EXPECT_TRUE(it.net->is_training());
      if (!model.backward(step, it.loss(step.batch().data, step.batch().target))) continue;
      model.update(step);
      step.commit();
      it.net->eval();
      if (step.number() == 2) {
        job.group().barrier();
        if (job.rank() == 1) ::raise(SIGKILL);
        job.group().barrier();
      }
      it.net->train();
    }
  };
  ASSERT_TRUE(start(2, trainer).all_exit_with(exit_code::kRestart, 1));
  ASSERT_EQ(saved().step, 2);
  finish(1, trainer);
}

TEST_F(TorchCpuRecipe, FlagsAndOptionsThatWereChangedInTheCodeApplyAtOnce) {
  launch(1, [](Recipe& it) { use_sgd(it, *it.net); }, 6);
  const auto edited = [](Recipe& it) {
    it.use<optim::SGD>(it.net->parameters(), optim::SGDOptions(0.05).momentum(0.25));
    it.set_up = [&] { it.thaw(false); };
    it.before_update = [&](std::int64_t /*step*/) {
      EXPECT_FALSE(it.backbone->weight.grad().defined());
      EXPECT_EQ(static_cast<optim::SGDOptions&>(options_of(it)).momentum(), 0.25);
    };
    it.tolerance = 0;
  };
  launch(2, edited, 10);
  launch(1, edited);
}

TEST_F(TorchCpuRecipe, ARateThatWasChangedInTheCodeIsReportedUntilItIsApplied) {
  const auto halving_from = [](double first, double in_epoch_2, bool applies = false) {
    return [=](Recipe& it) {
      use_sgd(it, *it.net, first);
      it.set_up = [&it, applies] {
        if (applies) it.once([&] { options_of(it).set_lr(0.01); });
      };
      it.begin_epoch = [&](int epoch) {
        if (epoch == 1) options_of(it).set_lr(options_of(it).get_lr() / 2);
      };
      it.before_update = [&it, in_epoch_2](std::int64_t step) {
        EXPECT_TRUE(step <= 8 || options_of(it).get_lr() == in_epoch_2) << step;
      };
      it.tolerance = 0;
    };
  };
  launch(1, halving_from(0.08, 0.04), 5);
  launch(1, halving_from(0.08, 0.04), 7);  // a schedule is no change
  for (const int step : {9, 11}) {
    const std::string log = launch(2, halving_from(0.01, 0.04), step, true);
    EXPECT_EQ(
        count_of(log, "was 0.08 and is now 0.01, but the job goes on from the saved one, 0.04"), 1);
    EXPECT_THAT(log, HasSubstr("set_lr(0.01)"));
  }
  launch(2, halving_from(0.01, 0.01, true), 14);
  launch(1, halving_from(0.01, 0.01));
}

// The model and the optimizer outlive the group, so they are made in no launch's first state.
TEST_F(TorchCpu, ALateGroupAndAScheduleSurviveTheLossOfARank) {
  const auto trainer = [](bool dies) {
    return [=](Job& job) {
      static Recipe it;
      if (!it.optimizer) use_sgd(it, *it.head);
      TorchModel model(job, "net", *it.net, *it.optimizer);
      TorchDataset data(Rows(4 * kBatch).stacked());
      DataLoader train(job, "train", data, {.batch_size = kBatch});
      for (const int epoch : job.epochs(3)) {
        if (epoch == 1) add_backbone(it);
        options_of(it).set_lr(options_of(it).get_lr() / 2);
        for (auto& step : train) {
          if (dies && step.number() == 7 && job.rank() == 1) ::raise(SIGKILL);
          const Tensor loss = it.loss(step.batch().data, step.batch().target);
          if (model.backward(step, loss)) model.update(step);
        }
      }
      job.log("{}", it.weights().square().sum().item<double>());
    };
  };
  const double unbroken = std::stod(finish(2, trainer(false)));
  settings = {{"LIMBER_ELASTIC_MIN_REPLICAS", "1"}};
  Cluster job = start(2, trainer(true));
  ASSERT_TRUE(job.all_exit_with(0, 1));
  EXPECT_NEAR(std::stod(job[0].out()), unbroken, 1e-5);
  EXPECT_THAT(job[0].err(), testing::Not(HasSubstr("learning rate")));
}

TEST_F(TorchCpuRecipe, AFreshJobTakesAnothersWeightsButNotWhatItsLoopChanged) {
  const auto starting_at = [](double rate) {
    return [=](Recipe& it) {
      use_sgd(it, *it.head, rate);
      it.thaw(false);
      it.begin_epoch = [&](int epoch) {
        if (epoch != 1) return;
        it.thaw(true);
        add_backbone(it);
      };
      it.tolerance = 0;
    };
  };
  launch(1, starting_at(0.05), 10);
  std::filesystem::rename(directory, scratch / "base");
  std::set<std::string> results{launch(2, starting_at(0.02))};
  for (const std::string states : {"net", ""}) {
    settings = {{"LIMBER_INIT_FROM", scratch / "base"}, {"LIMBER_INIT_STATES", states}};
    const bool weights_only = !states.empty();
    const auto checking = [&](Recipe& it) {
      starting_at(0.02)(it);
      it.before_update = [&](std::int64_t step) {
        EXPECT_EQ(it.backbone->weight.grad().defined(), step > 4);
        EXPECT_EQ(groups_of(it), step > 4 ? 2 : 1);
        EXPECT_EQ(options_of(it).get_lr(), weights_only ? 0.02 : 0.05);
        EXPECT_EQ(it.optimizer->state().empty(), weights_only && step == 1);
      };
    };
    const std::string log = launch(2, checking, 0, true);
    EXPECT_EQ(count_of(log, "was 0.05 and is now 0.02"), weights_only ? 0 : 1);
    const std::string hash = log.substr(log.find("hash"));
    results.insert(hash.substr(0, hash.find('\n') + 1));
  }
  EXPECT_EQ(results.size(), 3);
}

TEST_F(TorchCpu, TheManualsFineTuningResumes) {
  const auto trainer = [](std::int64_t stop_at) {
    return [=](Job& job) {
      Recipe it;
      nn::Sequential& net = it.net;
      const nn::Linear &backbone = it.backbone, &head = it.head;
      TorchDataset data(Rows(2 * kBatch).stacked());
      DataLoader loader(job, "train", data, {.batch_size = kBatch});

      for (auto& parameter : backbone->parameters()) parameter.requires_grad_(false);
      torch::optim::AdamW adamw(head->parameters(), 1e-3);
      limber::TorchModel model(job, "net", *net, adamw);

      for (const int epoch : job.epochs(10)) {
        if (epoch == 3) {
          for (auto& parameter : backbone->parameters()) parameter.requires_grad_(true);
          adamw.add_param_group(backbone->parameters());
          adamw.param_groups()[1].options().set_lr(1e-4);
        }
        for (auto& step : loader) {
          if (step.number() == stop_at) job.request_stop();
          if (model.backward(step, it.loss(step.batch().data, step.batch().target)))
            model.update(step);
        }
      }
      job.log("{} {}", adamw.state().size(), hash_of(flatten(*net)));
    };
  };
  const std::string unbroken = finish(1, trainer(0));
  EXPECT_THAT(unbroken, testing::StartsWith("4 "));
  for (const int step : {7, 13})
    ASSERT_TRUE(start(1, trainer(step)).all_exit_with(exit_code::kStopped));
  EXPECT_EQ(finish(1, trainer(0)), unbroken);
}

}  // namespace limber::test
