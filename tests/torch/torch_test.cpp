// One source file, since LibTorch's headers are slow to compile. Tensors exist only in the forks.

#include <ATen/autocast_mode.h>

#include <csignal>
#include <fstream>
#include <thread>

#include "adam_rule.hpp"
#include "awkward_trainers.hpp"
#include "device_trainers.hpp"
#include "fine_tuning_tests.hpp"
#include "fixture.hpp"
#include "manual_tests.hpp"
#include "optimizer_tests.hpp"
#include "rate_tests.hpp"
#include "support/tools.hpp"
#include "table_tests.hpp"
#include "tensor_tests.hpp"
#include "trainers.hpp"

namespace limber::test {
namespace {

INSTANTIATE_TEST_SUITE_P(On, TorchRecipe,
                         testing::Values(Backend::kCpu, Backend::kStandIn, Backend::kDevice),
                         name_of_backend);
INSTANTIATE_TEST_SUITE_P(On, Torch,
                         testing::Values(Backend::kCpu, Backend::kStandIn, Backend::kDevice),
                         name_of_backend);
INSTANTIATE_TEST_SUITE_P(On, TorchGpu, testing::Values(Backend::kStandIn, Backend::kDevice),
                         name_of_backend);

Trainer matching_plain(bool overlap) {
  return [=](Job& job) { expect_plain_results(job, {.bucket_bytes = 256, .overlap = overlap}); };
}

Trainer gan(const std::string& kind) {
  return [=](Job& job) { train_gan(job, kind, [](std::int64_t /*step*/) {}); };
}

void print_adam_gain(Job& job) {
  job.log("{}", adam_gain(job, 1, true));
}

// A line, its optimizer and data for a few steps.
struct Line {
  explicit Line(Job& job, std::int64_t outputs = 2)
      : net(kFeatures, outputs),
        model(job, "line", placed(*net), sgd),
        train(job, "train", data, {.batch_size = kBatch}) {}

  nn::Linear net;
  optim::SGD sgd{net->parameters(), 0.1};
  TorchModel model;
  TorchDataset<decltype(Rows(0).stacked())> data{Rows(2 * kBatch).stacked()};
  DataLoader<decltype(data)> train;
};

TEST_P(Torch, MatchesPlainLibTorchOnOneNode) {
  finish(1, matching_plain(false));
  for (const int replicas : {2, 3}) {
    const std::string without_overlap = finish(replicas, matching_plain(false));
    EXPECT_EQ(finish(replicas, matching_plain(true)), without_overlap);
  }
}

TEST_F(TorchCpu, MatchesPlainLibTorchAcrossTwoNodes) {
  LIMBER_NEEDS(can_make_namespaces(), "iproute2, and root to make namespaces");
  const Hosts hosts(2);
  for (const int replicas : {2, 3}) finish(replicas, matching_plain(true), &hosts);
  finish(2, gan("Adam"), &hosts);
  EXPECT_NEAR(std::stod(finish(3, print_adam_gain, &hosts)), std::stod(finish(1, print_adam_gain)),
              1e-3);
}

TEST_F(TorchCpu, MatchesPlainLibTorchWhileTheReplicasSharesDiffer) {
  finish(2, [](Job& job) {
    torch::manual_seed(0);
    Awkward net;
    torch::manual_seed(0);
    Awkward plain;
    const auto adam = make_optimizer("AdamW", net, kRate);
    const auto plain_adam = make_optimizer("AdamW", plain, kRate);
    TorchModel model(job, "net", net, *adam, {.bucket_bytes = 256, .overlap = true});
    const Rows rows(60 * kBatch);
    TorchDataset data(Rows(rows).stacked());
    DataLoader train(job, "train", data,
                     {.batch_size = kBatch,
                      .max_local_batch_size = 6,
                      .shuffle = false,
                      .balance_replicas = true});
    std::int64_t at = 0;
    std::int64_t pieces = 0;
    for (auto& step : train) {
      ++pieces;
      if (job.rank() == 1) std::this_thread::sleep_for(step.size() * std::chrono::milliseconds(1));
      const Tensor loss = torch::mse_loss(net.forward(step.batch().data), step.batch().target);
      if (!model.backward(step, loss)) continue;
      model.update(step);
      plain_adam->zero_grad();
      torch::mse_loss(plain.forward(rows.inputs.narrow(0, at, kBatch)),
                      rows.targets.narrow(0, at, kBatch))
          .backward();
      plain_adam->step();
      at += kBatch;
    }
    EXPECT_NE(pieces, 60 * 2);  // which even shares would give
    EXPECT_LT(distance(flatten(net), flatten(plain)), 1e-4);
  });
}

TEST_F(TorchCpu, ReducesABucketWhileBackwardRunsButOnlyInTheLastMicroBatch) {
  finish(2, [](Job& job) {
    nn::Linear first(kFeatures, 4), last(4, 1);
    nn::Sequential net(first, last);
    // The optimizer's last parameter gets its gradient late, and must not hold the others back.
    optim::SGD sgd({last->weight, last->bias, first->weight, first->bias}, 0.1);
    TorchModel model(job, "net", *net, sgd, {.bucket_bytes = 1, .overlap = true});
    TorchDataset data(Rows(kBatch).stacked());
    DataLoader train(job, "train", data, {.batch_size = kBatch, .max_local_batch_size = 6});
    const double own = 1 + 2 * job.rank();  // the last bias's gradient, whose mean is 2
    int checks = 0;
    for (auto& step : train) {
      const Tensor hidden = first(step.batch().data);
      hidden.register_hook([&](const Tensor& /*gradient*/) {
        const double wanted = step.is_last() ? 2 : own;
        EXPECT_TRUE(
            eventually([&] { return std::abs(last->bias.grad().item<double>() - wanted) < 1e-5; }));
        ++checks;
      });
      EXPECT_EQ(model.backward(step, own * last(hidden).mean()), step.is_last());
    }
    EXPECT_EQ(checks, 2);
  });
}

TEST_P(Torch, ResumesAGanBitForBitWithEachOptimizer) {
  for (const std::string kind : kOptimizers) {
    const std::string unbroken = finish(2, gan(kind));
    EXPECT_THAT(unbroken, HasSubstr("hash"));
    for (const int last_step : {1, 15}) {
      const auto stopping = [&](Job& job) {
        train_gan(job, kind, [&](std::int64_t step) {
          if (step == last_step) job.request_stop();
        });
      };
      ASSERT_TRUE(start(2, stopping).all_exit_with(exit_code::kStopped));
    }
    EXPECT_EQ(finish(2, gan(kind)), unbroken) << kind;
  }
}

TEST_P(Torch, ASurvivorOfAPeerLostInBackwardSavesTheLastWholeStep) {
  const std::string unbroken = finish(2, gan("Adam"));
  const auto dying = [arrived = directory / "arrived"](Job& job) {
    train_gan(job, "Adam", [&](std::int64_t step) {
      if (step != 13) return;
      if (job.rank() == 1) return std::ofstream(arrived).close();
      // Or the survivor might still be in the step before.
      EXPECT_TRUE(eventually([&] { return std::filesystem::exists(arrived); }));
      ::raise(SIGKILL);
    });
  };
  Cluster job = start(2, dying);
  ASSERT_TRUE(job.all_exit_with(exit_code::kRestart, 0));
  EXPECT_EQ(count_of(job[1].err(), "giving up"), 1);
  EXPECT_EQ(saved().step, 12);
  EXPECT_EQ(finish(2, gan("Adam")), unbroken);
}

// A spare takes the lost rank's place at once, so the job keeps its size, and so its bits.
TEST_P(Torch, ASpareReplacesARankLostInBackwardBitForBit) {
  const std::string unbroken = finish(2, gan("Adam"));
  settings = {{"LIMBER_ELASTIC_MIN_REPLICAS", "2"}, {"LIMBER_REPLICAS", "2"}};
  Cluster job = start(3, [&](Job& own) {
    train_gan(own, "Adam", [&](std::int64_t step) {
      if (step != 13 || std::getenv("LIMBER_RANK")[0] != '0') return;
      EXPECT_TRUE(eventually([&] { return std::filesystem::exists(scratch / "asked"); }));
      ::raise(SIGKILL);
    });
  });
  job[2].await_output("waiting for a place");
  write_file(scratch / "asked", "");
  ASSERT_TRUE(job.all_exit_with(0, 0));
  EXPECT_EQ(job[1].out(), unbroken);
  EXPECT_THAT(job[2].err(), HasSubstr("from a peer"));
}

TEST_P(Torch, WeighsTokensAndResumesAtAnotherSize) {
  const bool sparse = GetParam() != Backend::kStandIn;  // which has no sparse tensors
  for (const auto& [replicas, last_step] : {std::pair(3, 3), std::pair(1, 6)}) {
    const auto stopping = [=, stop_at = last_step](Job& job) {
      train_on_tokens(job, stop_at, sparse);
    };
    ASSERT_TRUE(start(replicas, stopping).all_exit_with(exit_code::kStopped));
  }
  finish(2, [=](Job& job) { train_on_tokens(job, 0, sparse); });
}

TEST_P(Torch, AStepWhoseBackwardThrewCannotGoOnButItsPassCan) {
  const std::string unbroken = finish(2, [](Job& job) { train_past_a_throw(job, false, 0); });
  for (const bool overlap : {false, true}) {
    EXPECT_EQ(finish(2, [=](Job& job) { train_past_a_throw(job, overlap, 2); }), unbroken);
  }
}

TEST_P(Torch, NothingThatAnUpdateCanReadDiffersBetweenRanks) {
  finish(3, expect_equal_updates);
}

TEST_P(Torch, RefusesGradientsThatItCouldNotReduce) {
  finish(2, expect_refused_gradients);
}

TEST_P(Torch, BuffersMoveOnceAStepByTheWholeBatchAndNotInASkippedStep) {
  finish(3, [](Job& job) {
    constexpr std::int64_t kHuge = (std::int64_t{1} << 60) + 1;
    nn::BatchNorm1d net(kFeatures), plain(kFeatures);
    const Tensor mask = net->register_buffer("mask", torch::full({2}, -INFINITY));
    const Tensor unset = net->register_buffer("unset", torch::full({1}, NAN));
    const Tensor huge = net->register_buffer("huge", torch::full({1}, kHuge, torch::kLong));
    placed(*plain);
    optim::SGD sgd(net->parameters(), 0.1);
    TorchModel model(job, "net", placed(*net), sgd);
    Rows rows(4 * 25);
    TorchDataset data(rows.stacked());
    DataLoader train(job, "train", data,
                     {.batch_size = 25, .max_local_batch_size = 5, .shuffle = false});
    for (auto& step : train) {
      const bool spoilt = step.number() == 2 && job.rank() == 1;
      const Tensor loss = net(step.batch().data).mean() * (spoilt ? NAN : 1);
      huge.add_(1);
      if (!model.backward(step, loss)) continue;
      model.update(step);
      plain(rows.inputs.narrow(0, 25 * (step.number() - 1), 25));
    }
    EXPECT_LT(distance(net->running_mean, plain->running_mean), 1e-6);
    EXPECT_EQ(net->num_batches_tracked.item<int>(), 3);
    EXPECT_EQ(huge.item<std::int64_t>(), kHuge + 3);
    EXPECT_EQ(mask[1].item<float>(), -INFINITY);
    EXPECT_TRUE(std::isnan(unset.item<float>()));
  });
}

TEST_P(Torch, TheAdamRuleFollowsItsFormulasThroughAWrapper) {
  finish(2, expect_adam_rule);
}

TEST_P(Torch, TheAdamRuleIsPlainAdamAtTheReferenceBatch) {
  finish(1, [](Job& job) {
    for (const std::string kind : kOptimizers) {
      const auto hash_under = [&](const std::string& name, const ScalingRule& rule) {
        torch::manual_seed(0);
        Awkward net;
        const auto optimizer = make_optimizer(kind, net, kRate);
        TorchModel model(job, kind + name, net, *optimizer);
        TorchDataset data(Rows(5 * kBatch).stacked());
        DataLoader train(job, kind + name, data,
                         {.batch_size = kBatch, .scaling = rule, .shuffle = false});
        for (auto& step : train) {
          const Tensor loss = torch::mse_loss(net.forward(step.batch().data), step.batch().target);
          if (model.backward(step, loss)) model.update(step);
        }
        return hash_of(flatten(net));
      };
      EXPECT_EQ(hash_under(" scaled", scaling::adam()), hash_under(" plain", scaling::linear()));
    }
  });
}

TEST_P(Torch, TheAdamRuleTakesOverMomentsThatItDidNotMake) {
  finish(1, expect_no_jump_on_taking_up_the_rule);
}

TEST_F(TorchCpu, TheAdamRuleResumesACheckpointFromBeforeIt) {
  const auto going_on = [](Job& job) { train_into_the_rule(job, false); };
  const auto stopping = [](Job& job) { train_into_the_rule(job, true); };
  const std::string unbroken = finish(1, going_on);
  ASSERT_TRUE(start(1, stopping).all_exit_with(exit_code::kStopped));
  EXPECT_LT(saved().step, FixedGradients::kSteps / 2);
  EXPECT_EQ(finish(1, going_on), unbroken);
}

TEST_P(Torch, TheAdamRuleCorrectsThePreconditionersBias) {
  finish(1, expect_a_gain_that_ignores_the_moments_bias);
}

TEST_P(Torch, TheAdamRuleLeavesACenteredRmspropItsVariance) {
  finish(1, expect_bounded_steps_of_a_forgetful_rmsprop);
  finish(1, expect_a_centered_rmsprop_to_keep_the_reference_spread);
}

// Adam takes the same steps whatever a layer's gradient is multiplied by.
TEST_P(Torch, NoiseIsMeasuredAsAdamSeesIt) {
  const std::string shared = finish(2, [](Job& job) {
    const double gain = adam_gain(job, 1, true);
    EXPECT_NEAR(adam_gain(job, 1024, true), gain, 1e-3);
    EXPECT_GT(adam_gain(job, 1024, false), 1.5 * adam_gain(job, 1, false));
    EXPECT_GT(gain, 1.05);
    job.log("{}", gain);
  });
  EXPECT_NEAR(std::stod(shared), std::stod(finish(1, print_adam_gain)), 1e-3);
}

TEST_P(Torch, TwoModelsShareAStepUnderAutocast) {
  finish(2, [](Job& job) {
    const auto make = [] {
      torch::manual_seed(0);
      nn::Linear first(kFeatures, 16);
      nn::Sequential made(first, nn::Linear(16, 2));
      placed(*made);
      return made;
    };
    auto net = make(), plain = make();
    optim::SGD lower(net[0]->parameters(), 0.1), upper(net[1]->parameters(), 0.1);
    optim::SGD whole(plain->parameters(), 0.1);
    TorchModel encoder(job, "encoder", *net[0], lower), decoder(job, "decoder", *net[1], upper);
    Rows rows(20 * kBatch);
    TorchDataset data(rows.stacked());
    DataLoader train(job, "train", data,
                     {.batch_size = kBatch, .max_local_batch_size = 6, .shuffle = false});

    at::autocast::set_autocast_dtype(device.type(), at::kBFloat16);
    at::autocast::set_autocast_enabled(device.type(),
                                       true);  // left on, so that stale casts would show
    for (auto& step : train) {
      const Tensor outputs = net->forward(step.batch().data);
      EXPECT_EQ(outputs.scalar_type(), at::kBFloat16);
      torch::mse_loss(outputs, step.batch().target).backward();
      if (!encoder.reduce(step, decoder)) continue;
      encoder.update(step);
      decoder.update(step);
    }
    at::autocast::set_autocast_enabled(device.type(), false);

    for (std::int64_t at = 0; at < 20 * kBatch; at += kBatch) {
      whole.zero_grad();
      torch::mse_loss(plain->forward(rows.inputs.narrow(0, at, kBatch)),
                      rows.targets.narrow(0, at, kBatch))
          .backward();
      whole.step();
    }
    EXPECT_LT(distance(flatten(*net), flatten(*plain)), 0.01);
    EXPECT_GT(distance(flatten(*make()), flatten(*plain)), 0.2);
  });
}

TEST_P(Torch, RefusesMisuseAndCarriesOn) {
  finish(2, [](Job& job) {
    Line line(job);
    nn::Linear other(2, 2);
    other->weight.set_data(other->weight.to(torch::kComplexFloat));
    placed(*other);
    optim::SGD of_complex(other->parameters(), 0.1), second(line.net->parameters(), 0.1);
    EXPECT_THAT([&] { TorchModel(job, "b", *other, of_complex); },
                refusal("weight of model \"b\" is ComplexFloat[2, 2]"));
    EXPECT_THAT([&] { TorchModel(job, "c", *line.net, second); }, refusal("another TorchModel"));
    EXPECT_THAT([&] { TorchModel(job, "d", *other, of_complex, {.bucket_bytes = 0}); },
                refusal("bucket_bytes is 0"));
    for (auto& step : line.train) {
      const auto backward = [&] {
        return line.model.backward(step, line.net(step.batch().data).mean());
      };
      const auto update = [&] { line.model.update(step); };
      EXPECT_THAT(update, refusal("takes one update"));
      EXPECT_TRUE(backward());
      EXPECT_THAT(backward, refusal("takes one backward or reduce"));
      update();
      EXPECT_THAT(update, refusal("takes one update"));
    }
    EXPECT_EQ(job.steps(), 2);
  });
}

TEST_P(Torch, ACheckpointOfAnotherShapeIsRefusedAndKept) {
  const auto with_outputs = [](std::int64_t outputs) {
    return [=](Job& job) {
      Line line(job, outputs);
      for (auto& step : line.train) {
        if (line.model.backward(step, line.net(step.batch().data).mean())) line.model.update(step);
      }
    };
  };
  ASSERT_TRUE(start(1, with_outputs(2)).all_exit_with(0));
  Cluster changed = start(1, with_outputs(3));
  EXPECT_TRUE(changed.all_exit_with(exit_code::kFailed));
  EXPECT_THAT(changed.output(),
              HasSubstr("it has weight as Float[2, 8], but the program weight as Float[3, 8]"));
  EXPECT_TRUE(start(2, with_outputs(2)).all_exit_with(0));
  EXPECT_EQ(saved().step, 2);
}

TEST_P(TorchGpu, ReducesGradientsThatAnotherStreamProduces) {
  const auto racing = [](Job& job) {
    if (GetParam() == Backend::kStandIn) stand_in().eager_kernels = true;
    expect_side_stream_results(job);
  };
  for (const int replicas : {1, 2}) finish(replicas, racing);
}

TEST_P(TorchGpu, UpdatesAllParametersAtOnceAsLibTorchDoesInTurn) {
  finish(1, expect_fused_updates);
}

TEST_P(TorchGpu, TheAdamRuleStaysOnTheDevice) {
  finish(1, expect_the_rule_to_stay_on_the_device);
}

TEST_P(TorchGpu, TrainsParametersOfBfloat16BesideFloats) {
  finish(2, expect_mixed_types_to_learn);
}

TEST_P(TorchGpu, MeasuresTheNoiseThatTheCpuDoes) {
  const double on_gpu = std::stod(finish(2, print_adam_gain));
  const auto on_cpu = [](Job& job) {
    device = at::kCPU;
    print_adam_gain(job);
  };
  EXPECT_NEAR(on_gpu, std::stod(finish(1, on_cpu)), 1e-3);
}

TEST_F(TorchStandIn, CallsNcclOnceFor32MiBAndLeavesTheRnnStateAlone) {
  finish(2, [](Job& job) {
    nn::Module net;
    for (const char* name : {"a", "b", "c", "d", "e"}) {
      net.register_parameter(name, torch::zeros({2 << 20}, device));
    }
    optim::SGD sgd(net.parameters(), 0.1);
    TorchModel model(job, "net", net, sgd);
    const int resets = stand_in().rnn_state_resets;
    StepDriver driver(job, "train", {.batch_size = 2});
    for (Step& step : driver.micro_batches(driver.begin_step().value())) {
      EXPECT_TRUE(model.backward(step, net.parameters().front().sum()));
    }
    EXPECT_EQ(stand_in().sums, 2 + 1) << "for 40 MiB, with the tally";
    EXPECT_EQ(stand_in().rnn_state_resets, resets);
  });
}

}  // namespace
}  // namespace limber::test
