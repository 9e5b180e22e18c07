#pragma once

// The job in tests/weights/format1, which the first release wrote. Do not change either.

#include <torch/nn/module.h>
#include <torch/optim/sgd.h>

#include "limber/torch.hpp"

namespace limber::test {

inline torch::Tensor counting(float step = 1) {
  return torch::arange(6.0).view({2, 3}).mul(step);
}

struct SampleJob {
  /// Every value is multiplied by `scale`, which was 1.
  explicit SampleJob(float scale) : temperature(torch::tensor(9 * scale).requires_grad_()) {
    const torch::Tensor wte = net.register_parameter("wte", counting(scale));
    const auto head = net.register_module("head", std::make_shared<torch::nn::Module>());
    head->register_parameter("weight", wte);
    head->register_parameter("frozen", counting(scale).to(at::kBFloat16), /*requires_grad=*/false);
    net.register_buffer("mask as Bool[1]", counting(scale).gt(2));
    net.register_buffer("count", torch::tensor(7 * scale).to(at::kLong));
    net.register_buffer("empty", torch::empty({0, 3}));
    net.register_buffer("transposed", counting(scale).to(at::kHalf).t());
    line.register_parameter("weight", counting(scale));
    line.register_parameter("bias", torch::tensor({-1.0F, -2.0F}).mul(scale));
  }

  void run(Job& job) {
    torch::optim::SGD net_optimizer(std::vector{net.parameters()[0], temperature}, 0.1);
    torch::optim::SGD line_optimizer(line.parameters(), 0.1);
    const TorchModel net_model(job, "net", net, net_optimizer);
    const TorchModel line_model(job, "line", line, line_optimizer);
    for ([[maybe_unused]] const int epoch : job.epochs(1)) continue;
  }

  torch::nn::Module net;
  torch::nn::Module line;
  torch::Tensor temperature;  ///< Trained, though no module has it.
};

}  // namespace limber::test
