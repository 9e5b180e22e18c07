#pragma once

// Small models, data and optimizers.

#include <torch/data/datasets/base.h>
#include <torch/data/datasets/map.h>
#include <torch/data/transforms/stack.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include <array>
#include <memory>
#include <string>

namespace limber::test {

namespace nn = torch::nn;
namespace optim = torch::optim;
using torch::Tensor;

inline constexpr std::int64_t kFeatures = 8;

/// Where this rank's models and data live. The fixture sets it before the trainer runs.
inline at::Device device = at::kCPU;

/// Moves the module there. Its weights were drawn on the host, so they are the same on any device.
inline nn::Module& placed(nn::Module& module) {
  module.to(device);
  return module;
}

/// The same rows in every process. With `jitter` it draws noise, as a random transform does.
class Rows : public torch::data::datasets::Dataset<Rows> {
 public:
  explicit Rows(std::int64_t count, double jitter = 0)
      : inputs(torch::arange(count * kFeatures).view({count, kFeatures}).square().sin().to(device)),
        targets(inputs.slice(1, 0, 2).mul(2).add(1)),
        jitter_(jitter) {}

  torch::data::Example<> get(std::size_t index) override {
    const auto row = static_cast<std::int64_t>(index);
    return {jitter_ > 0 ? inputs[row] + jitter_ * torch::randn(kFeatures).to(device) : inputs[row],
            targets[row]};
  }
  [[nodiscard]] std::optional<std::size_t> size() const override { return inputs.size(0); }

  auto stacked() { return map(torch::data::transforms::Stack<>()); }

  Tensor inputs;
  Tensor targets;

 private:
  double jitter_;
};

/// Has every kind of parameter that a reducer can trip over.
struct Awkward : nn::Module {
  Awkward() {
    frozen->weight.requires_grad_(false);
    frozen->bias.requires_grad_(false);
    conv->weight.set_data(conv->weight.detach().contiguous(at::MemoryFormat::ChannelsLast));
    register_module("tied_again", tied);
    placed(*this);
  }

  Tensor forward(const Tensor& inputs) {
    Tensor hidden = conv(inputs.view({-1, 2, 2, 2})).flatten(1).tanh();
    hidden = tied(frozen(tied(hidden).tanh()).tanh());
    // Some steps use this layer on one rank or in one micro-batch only, and others not at all.
    const Tensor chosen = inputs.slice(1, 0, 1).gt(0.995);
    if (chosen.any().item<bool>()) hidden = hidden + chosen * rare(inputs);
    return head(hidden);
  }

  nn::Conv2d conv = register_module("conv", nn::Conv2d(2, 12, 2));
  nn::Linear tied = register_module("tied", nn::Linear(12, 12));
  nn::Linear frozen = register_module("frozen", nn::Linear(12, 12));
  nn::Linear rare = register_module("rare", nn::Linear(kFeatures, 12));
  nn::Linear unused = register_module("unused", nn::Linear(3, 3));
  nn::Linear head = register_module("head", nn::Linear(12, 2));
};

/// Without the repeats of tied ones, which LibTorch's optimizers would update twice.
inline std::vector<Tensor> distinct_parameters(const nn::Module& module) {
  std::vector<Tensor> distinct;
  for (const Tensor& parameter : module.parameters()) {
    const auto is_it = [&](const Tensor& other) { return other.is_same(parameter); };
    if (std::ranges::none_of(distinct, is_it)) distinct.push_back(parameter);
  }
  return distinct;
}

inline constexpr std::array kOptimizers{"SGD", "Adam", "AdamW", "RMSprop"};

/// With weight decay, and a second group for the biases at twice the rate.
inline std::unique_ptr<optim::Optimizer> make_optimizer(const std::string& kind,
                                                        const nn::Module& module, double rate) {
  std::vector<optim::OptimizerParamGroup> groups(2, std::vector<Tensor>());
  for (const Tensor& parameter : distinct_parameters(module)) {
    groups[parameter.dim() == 1 ? 1 : 0].params().push_back(parameter);
  }
  std::unique_ptr<optim::Optimizer> optimizer;
  if (kind == "SGD") {
    optimizer = std::make_unique<optim::SGD>(
        groups, optim::SGDOptions(rate).momentum(0.9).weight_decay(0.1));
  } else if (kind == "Adam") {
    optimizer = std::make_unique<optim::Adam>(
        groups, optim::AdamOptions(rate).amsgrad(true).eps(1e-4).weight_decay(0.1));
  } else if (kind == "AdamW") {
    optimizer = std::make_unique<optim::AdamW>(groups, optim::AdamWOptions(rate).eps(1e-4));
  } else {
    optimizer = std::make_unique<optim::RMSprop>(
        groups, optim::RMSpropOptions(rate / 4).momentum(0.5).centered(true).eps(1e-4));
  }
  optim::OptimizerOptions& biases = optimizer->param_groups()[1].options();
  biases.set_lr(2 * biases.get_lr());
  return optimizer;
}

/// The parameters and buffers, end to end, on the host.
inline Tensor flatten(const nn::Module& module) {
  std::vector<Tensor> parts;
  for (const auto& tensors : {module.parameters(), module.buffers()}) {
    for (const Tensor& tensor : tensors) parts.push_back(tensor.detach().cpu().flatten());
  }
  return torch::cat(parts);
}

inline std::size_t hash_of(const Tensor& flat) {
  return std::hash<std::string_view>()({static_cast<const char*>(flat.data_ptr()), flat.nbytes()});
}

inline double distance(const Tensor& left, const Tensor& right) {
  return left.cpu().sub(right.cpu()).abs().max().item<double>();
}

}  // namespace limber::test
