#pragma once

// The two sides of the diff in docs/libtorch.md.

#include <torch/data.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/utils/clip_grad.h>

#include "limber/torch.hpp"
#include "models.hpp"

namespace limber::test {

template <class Source>
void plain_loop(torch::nn::Sequential& net, const Source& dataset) {
  // sample: plain
  torch::optim::SGD sgd(net->parameters(), torch::optim::SGDOptions(0.05).momentum(0.5));
  auto loader = torch::data::make_data_loader(dataset, 32);

  for (int epoch = 0; epoch < 10; ++epoch) {
    for (auto& batch : *loader) {
      sgd.zero_grad();
      const auto loss = torch::mse_loss(net->forward(batch.data), batch.target);
      loss.backward();
      torch::nn::utils::clip_grad_norm_(net->parameters(), 1.0);
      sgd.step();
    }
    if (epoch == 7) sgd.param_groups()[0].options().set_lr(0.01);
  }
  // end of sample
}

template <class Source>
void elastic_loop(Job& job, torch::nn::Sequential& net, const Source& dataset) {
  // sample: elastic
  torch::optim::SGD sgd(net->parameters(), torch::optim::SGDOptions(0.05).momentum(0.5));
  limber::TorchModel model(job, "net", *net, sgd);
  limber::TorchDataset data(dataset);
  limber::DataLoader loader(job, "train", data, {.batch_size = 32});

  for (const int epoch : job.epochs(10)) {
    for (auto& step : loader) {
      const auto& batch = step.batch();
      const auto loss = torch::mse_loss(net->forward(batch.data), batch.target);
      if (!model.backward(step, loss)) continue;
      torch::nn::utils::clip_grad_norm_(net->parameters(), 1.0);
      model.update(step);
    }
    if (epoch == 7) sgd.param_groups()[0].options().set_lr(0.01);
  }
  // end of sample
}

}  // namespace limber::test
