#pragma once

// Trainers that several tests run. Each rank checks its own results.

#include <gtest/gtest.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/utils/clip_grad.h>
#include <torch/optim/schedulers/step_lr.h>

#include <functional>

#include "limber/torch.hpp"
#include "models.hpp"

namespace limber::test {

inline constexpr std::int64_t kBatch = 24;
/// Twenty steps, the last so short that some micro-batches are padding.
inline constexpr std::int64_t kSamples = 19 * kBatch + 2;
inline constexpr double kRate = 0.01;
inline constexpr double kClip = 1.5;

inline Tensor train_plainly(const std::string& kind) {
  torch::manual_seed(0);
  Awkward net;
  const auto optimizer = make_optimizer(kind, net, 2 * kRate);
  optim::StepLR scheduler(*optimizer, 7, 0.5);
  const Rows rows(kSamples);
  int uses_of_rare = 0;
  for (std::int64_t at = 0; at < kSamples; at += kBatch) {
    optimizer->zero_grad();
    torch::mse_loss(net.forward(rows.inputs.slice(0, at, at + kBatch)),
                    rows.targets.slice(0, at, at + kBatch))
        .backward();
    uses_of_rare += net.rare->weight.grad().defined() ? 1 : 0;
    nn::utils::clip_grad_norm_(distinct_parameters(net), kClip);
    optimizer->step();
    scheduler.step();
  }
  EXPECT_TRUE(uses_of_rare > 2 && uses_of_rare < 18) << uses_of_rare;
  return flatten(net);
}

/// Each way in which a trainer may get a micro-batch's gradient to the reduction, in turn.
inline bool reduce_somehow(TorchModel& model, optim::Optimizer& optimizer, Step& step,
                           const std::function<Tensor()>& loss) {
  switch (step.number() % 5) {
    case 0:
      loss().backward();
      return model.reduce(step);
    case 1:
      loss().mul(0.25).backward();
      return model.backward(step, loss().mul(0.75));
    case 2:
    case 3:
      loss().mul(100).backward();
      optimizer.zero_grad(/*set_to_none=*/step.number() % 5 == 2);
      return model.backward(step, loss());
    default:
      return model.backward(step, loss());
  }
}

inline void expect_plain_results(Job& job, const TorchOptions& options) {
  for (const std::string kind : kOptimizers) {
    torch::manual_seed(job.rank());  // all start from rank 0's weights
    Awkward net;
    const auto optimizer = make_optimizer(kind, net, kRate);
    optim::StepLR scheduler(*optimizer, 7, 0.5);
    TorchModel model(job, kind, net, *optimizer, options);
    const Tensor first = flatten(net);
    TorchDataset data(Rows(kSamples).stacked());
    DataLoader train(job, kind, data,
                     {.batch_size = kBatch,
                      .max_local_batch_size = 5,
                      .scaling = [](const ScalingInput& /*input*/) { return 2.0; },
                      .shuffle = false});
    const void* view = nullptr;
    for (auto& step : train) {
      const auto loss = [&] {
        return torch::mse_loss(net.forward(step.batch().data), step.batch().target);
      };
      if (!reduce_somehow(model, *optimizer, step, loss)) continue;
      const Tensor gradient = net.head->weight.grad();
      EXPECT_GT(gradient.storage().nbytes(), gradient.nbytes());  // a view into a bucket
      EXPECT_EQ(gradient.data_ptr(), view == nullptr ? view = gradient.data_ptr() : view);
      EXPECT_FALSE(net.unused->weight.grad().defined());
      nn::utils::clip_grad_norm_(distinct_parameters(net), kClip);
      model.update(step);
      scheduler.step();
    }
    const Tensor plain = train_plainly(kind);
    EXPECT_LT(distance(flatten(net), plain), 1e-5) << kind;
    EXPECT_GT(distance(first, plain), 0.1) << kind;
    job.log("hash {}", hash_of(flatten(net)));
  }
}

/// The gain after twenty steps of Adam, on a loss in which one layer counts `emphasis` times.
inline double adam_gain(Job& job, double emphasis, bool precondition) {
  torch::manual_seed(0);
  nn::Linear noisy(kFeatures, 9), steady(kFeatures, 9);
  nn::Sequential net(noisy, steady);
  optim::Adam adam(net->parameters(), optim::AdamOptions(1e-3).eps(0));
  const std::string name = fmt::format("{} {}", emphasis, precondition);
  TorchModel model(job, name, placed(*net), adam, {.precondition_noise = precondition});
  TorchDataset data(Rows(20 * kBatch).stacked());
  DataLoader train(job, name, data,
                   {.batch_size = kBatch,
                    .max_local_batch_size = 4,
                    .reference_batch_size = 2,
                    .scaling = [](const ScalingInput& /*input*/) { return 1.0; },
                    .shuffle = false});
  double gain = 0;
  for (auto& step : train) {
    const Tensor inputs = step.batch().data;
    const Tensor loss = emphasis * noisy(inputs).mul(inputs.slice(1, 0, 1)).mean() +
                        steady(inputs + 3).square().mean();
    if (!model.backward(step, loss)) continue;
    gain = step.gain();
    model.update(step);
  }
  return gain;
}

/// Called with the step's number as the critic's last backward pass in it begins.
using MidBackward = std::function<void(std::int64_t)>;

/// Alternates two models with all that a restart could lose: dropout, a random transform, batch
/// norm, a schedule, a layer thawed on the way, and a rate that depends on the noise. Prints a
/// hash.
inline void train_gan(Job& job, const std::string& kind, const MidBackward& mid_backward) {
  const auto make = [](std::int64_t outputs) {
    return nn::Sequential(nn::Linear(kFeatures, 16), nn::BatchNorm1d(16), nn::Tanh(),
                          nn::Dropout(0.3), nn::Linear(16, outputs));
  };
  torch::manual_seed(job.resumed() ? 99 : job.rank());
  auto generator = make(kFeatures), critic = make(1);
  const auto generator_optimizer = make_optimizer(kind, *generator, kRate);
  const auto critic_optimizer = make_optimizer(kind, *critic, kRate);
  optim::StepLR scheduler(*critic_optimizer, 3, 0.9);
  TorchModel generating(job, "generator", placed(*generator), *generator_optimizer);
  TorchModel judging(job, "critic", placed(*critic), *critic_optimizer,
                     {.scheduler = &scheduler, .bucket_bytes = 64, .overlap = true});
  TorchDataset data(Rows(10 * kBatch, 0.1).stacked());
  DataLoader train(job, "train", data,
                   {.batch_size = kBatch,
                    .max_local_batch_size = 6,
                    .reference_batch_size = 8,
                    .scaling = scaling::adam()});
  for ([[maybe_unused]] const int epoch : job.epochs(3)) {
    for (auto& step : train) {
      generator->parameters().front().requires_grad_(step.number() > 4);
      EXPECT_EQ(at::globalContext().defaultGenerator(device).current_seed(), step.seed());
      const Tensor fake = generator->forward(step.batch().data + torch::randn(kFeatures, device));
      if (step.number() % 2 == 0) {
        const Tensor loss = torch::softplus(-critic->forward(fake)).mean();
        if (generating.backward(step, loss)) generating.update(step);
        continue;
      }
      torch::softplus(critic->forward(fake.detach())).mean().backward();
      const Tensor score = critic->forward(step.batch().data);
      if (step.is_last()) score.register_hook([&](const Tensor&) { mid_backward(step.number()); });
      if (judging.backward(step, torch::softplus(-score).mean())) {
        judging.update(step);
        scheduler.step();
      }
    }
  }
  const Tensor all = torch::cat({flatten(*generator), flatten(*critic)});
  const std::size_t hash = hash_of(all);
  EXPECT_EQ(hash, job.group().broadcast(hash));
  EXPECT_TRUE(all.isfinite().all().item<bool>());
  job.log("hash {}", hash);
}

}  // namespace limber::test
