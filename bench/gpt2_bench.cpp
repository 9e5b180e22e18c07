// usage: gpt2_bench limber|plain cpu|cuda CONFIG TOKENS BATCH_SIZE WARM_UP_STEPS
// Times the GPT-2 example's step, in Limber or in a plain loop, over one pass of the tokens in
// order.

#include <torch/cuda.h>
#include <torch/utils.h>

#include <chrono>
#include <limber/torch.hpp>
#include <numeric>

#include "gpt2/training.hpp"

namespace gpt2 {
namespace {

constexpr double kLearningRate = 1e-4;

// Waits for the GPU only at the two ends of the timed steps.
class Stopwatch {
 public:
  Stopwatch(torch::Device device, std::int64_t warm_up, std::int64_t steps)
      : device_(device), warm_up_(warm_up), steps_(steps) {}

  void end_step(std::int64_t number, const torch::Tensor& loss) {
    if (number == warm_up_) began_ = now();
    if (number != steps_) return;
    const std::chrono::duration<double> taken = now() - began_;
    fmt::print("{{\"step_seconds\": {}, \"loss\": {}}}\n",
               taken.count() / static_cast<double>(steps_ - warm_up_), loss.item<double>());
  }

 private:
  [[nodiscard]] std::chrono::steady_clock::time_point now() const {
    if (device_.is_cuda()) torch::cuda::synchronize(device_.index());
    return std::chrono::steady_clock::now();
  }

  torch::Device device_;
  std::int64_t warm_up_;
  std::int64_t steps_;
  std::chrono::steady_clock::time_point began_;
};

// The update of one group, as Python's AdamW makes it with fused=True.
class FusedAdamW {
 public:
  explicit FusedAdamW(const torch::optim::OptimizerParamGroup& group)
      : options_(static_cast<const torch::optim::AdamWOptions&>(group.options())),
        parameters_(group.params()),
        count_(parameters_.front().new_zeros({})) {
    for (const torch::Tensor& parameter : parameters_) {
      means_.push_back(torch::zeros_like(parameter));
      squares_.push_back(torch::zeros_like(parameter));
    }
  }

  void step() {
    const torch::NoGradGuard no_grad;
    std::vector<torch::Tensor> gradients;
    gradients.reserve(parameters_.size());
    for (const torch::Tensor& parameter : parameters_) {
      gradients.push_back(std::exchange(parameter.mutable_grad(), {}));
    }
    const std::vector<torch::Tensor> counts(parameters_.size(), count_.add_(1));
    const auto [beta1, beta2] = options_.betas();
    torch::_fused_adamw_(parameters_, gradients, means_, squares_, {}, counts, options_.lr(), beta1,
                         beta2, options_.weight_decay(), options_.eps(), /*amsgrad=*/false,
                         /*maximize=*/false);
  }

 private:
  torch::optim::AdamWOptions options_;
  std::vector<torch::Tensor> parameters_;
  std::vector<torch::Tensor> means_;
  std::vector<torch::Tensor> squares_;
  torch::Tensor count_;
};

void time_steps(limber::Job& job, const std::vector<std::string>& words) {
  if (words.size() != 6 || (words[0] != "limber" && words[0] != "plain")) {
    throw limber::UsageError(
        "usage: gpt2_bench limber|plain cpu|cuda CONFIG TOKENS BATCH_SIZE WARM_UP_STEPS");
  }
  const torch::Device device = choose_device(job, words[1]);
  const Config config = read_config(words[2]);
  TokenFile tokens(words[3], config.n_positions, config);
  const std::int64_t batch_size = std::stoi(words[4]);
  const std::int64_t steps = tokens.size() / batch_size;
  Stopwatch stopwatch(device, std::stoi(words[5]), steps);

  torch::manual_seed(0);
  Model net(config);
  net.randomize();
  net.to(device);
  torch::optim::AdamW adamw = make_optimizer(net, kLearningRate);

  if (words[0] == "limber") {
    limber::TorchModel model(job, "model", net, adamw, {.precondition_noise = false});
    limber::DataLoader loader(job, "train", tokens, {.batch_size = batch_size, .shuffle = false});
    for (auto& step : loader) {
      const torch::Tensor loss = training_loss(net, to_device(step.batch(), device));
      if (!model.backward(step, loss)) throw limber::Error("the gradient is not finite");
      clip_gradients(adamw);
      model.update(step);
      stopwatch.end_step(step.number(), loss);
    }
    return;
  }

  std::vector<FusedAdamW> updates(adamw.param_groups().begin(), adamw.param_groups().end());
  std::vector<std::int64_t> indices(batch_size);
  for (std::int64_t number = 1; number <= steps; ++number) {
    std::iota(indices.begin(), indices.end(), (number - 1) * batch_size);
    const torch::Tensor loss = training_loss(net, to_device(tokens.fetch(indices), device));
    loss.backward();
    clip_gradients(adamw);
    for (FusedAdamW& update : updates) update.step();
    stopwatch.end_step(number, loss);
  }
}

}  // namespace
}  // namespace gpt2

int main(int argc, char** argv) {
  return limber::run([&](limber::Job& job) { gpt2::time_steps(job, {argv + 1, argv + argc}); });
}
