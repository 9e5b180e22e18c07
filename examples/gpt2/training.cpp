#include "training.hpp"

#include <ATen/autocast_mode.h>
#include <torch/cuda.h>

namespace gpt2 {
namespace {

constexpr double kWeightDecay = 0.1;
constexpr double kMaxGradientNorm = 1;

class GpuAutocast {
 public:
  GpuAutocast() {
    at::autocast::set_autocast_dtype(torch::kCUDA, torch::kBFloat16);
    at::autocast::set_autocast_enabled(torch::kCUDA, true);
  }
  GpuAutocast(const GpuAutocast&) = delete;
  GpuAutocast& operator=(const GpuAutocast&) = delete;
  ~GpuAutocast() {
    at::autocast::set_autocast_enabled(torch::kCUDA, false);
    at::autocast::clear_cache();
  }
};

}  // namespace

torch::Device choose_device(limber::Job& job, std::string_view name) {
  if (name == "cpu") return torch::kCPU;
  if (!torch::cuda::is_available()) {
    throw limber::UsageError(
        "--device is cuda, but LibTorch finds no GPU, or was built without CUDA");
  }
  return {torch::kCUDA, static_cast<torch::DeviceIndex>(limber::select_gpu(job))};
}

torch::Tensor to_device(const Sequences& batch, torch::Device device) {
  const torch::Tensor host = torch::empty(
      std::ssize(batch.tokens), torch::dtype(torch::kLong).pinned_memory(device.is_cuda()));
  std::ranges::copy(batch.tokens, host.data_ptr<std::int64_t>());
  return host.view({-1, batch.length + 1}).to(device, /*non_blocking=*/true);
}

torch::Tensor training_loss(const Model& model, const torch::Tensor& tokens) {
  const GpuAutocast autocast;  // which leaves tensors on the host alone
  return model.token_losses(tokens).mean();
}

torch::optim::AdamW make_optimizer(const Model& model, double learning_rate) {
  std::vector<torch::Tensor> matrices;
  std::vector<torch::Tensor> vectors;
  for (const torch::Tensor& parameter : model.distinct_parameters()) {
    (parameter.dim() == 2 ? matrices : vectors).push_back(parameter);
  }
  const auto group = [&](const std::vector<torch::Tensor>& parameters, double decay) {
    auto options = std::make_unique<torch::optim::AdamWOptions>(learning_rate);
    options->betas({0.9, 0.95}).weight_decay(decay);
    return torch::optim::OptimizerParamGroup(parameters, std::move(options));
  };
  return torch::optim::AdamW({group(matrices, kWeightDecay), group(vectors, 0)});
}

// torch::nn::utils::clip_grad_norm_ launches kernels for each tensor, and waits for the norm.
void clip_gradients(const torch::optim::Optimizer& optimizer) {
  std::vector<torch::Tensor> gradients;
  for (const auto& group : optimizer.param_groups()) {
    for (const torch::Tensor& parameter : group.params()) {
      if (parameter.grad().defined()) gradients.push_back(parameter.grad());
    }
  }
  const torch::Tensor norm = torch::stack(torch::_foreach_norm(gradients)).norm();
  torch::_foreach_mul_(gradients, (kMaxGradientNorm / norm).clamp_max(1));
}

}  // namespace gpt2
