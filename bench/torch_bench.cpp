// usage: torch_bench mlp|conv STEPS default|thread|no-thread
// Times the steps of a LibTorch model at a local batch of 64. torch_ddp.py does the same under DDP.

#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include <chrono>
#include <limber/torch.hpp>

#include "fashion_conv/net.hpp"

namespace {

constexpr std::int64_t kLocalBatch = 64;

torch::nn::Sequential make_mlp() {
  namespace nn = torch::nn;
  return nn::Sequential(nn::Flatten(), nn::Linear(784, 256), nn::ReLU(), nn::Linear(256, 10));
}

// Both models fit in one bucket of the usual size, which leaves a thread nothing to do.
limber::TorchOptions options_for(const std::string& mode) {
  if (mode == "default") return {};
  return {.bucket_bytes = 8 << 10, .overlap = mode == "thread"};
}

struct Noise {
  [[nodiscard]] std::int64_t size() const { return samples; }
  [[nodiscard]] auto fetch(std::span<const std::int64_t> /*indices*/) const {
    return std::pair(images, labels);
  }

  std::int64_t samples = 0;
  torch::Tensor images = torch::randn({kLocalBatch, 1, 28, 28});
  torch::Tensor labels = torch::randint(10, {kLocalBatch}, torch::kLong);
};

void time_steps(limber::Job& job, const std::string& name, int steps, const std::string& mode) {
  using Clock = std::chrono::steady_clock;
  torch::set_num_threads(1);
  torch::manual_seed(job.rank());
  auto net = name == "mlp" ? make_mlp() : fashion::make_conv_net();
  torch::optim::SGD sgd(net->parameters(), torch::optim::SGDOptions(1e-4).momentum(0.9));
  limber::TorchModel model(job, "net", *net, sgd, options_for(mode));

  const std::int64_t batch_size = kLocalBatch * job.replicas();
  const int warm_up = steps / 4;
  const Noise data{.samples = batch_size * (warm_up + steps + 1)};
  limber::DataLoader train(job, "train", data, {.batch_size = batch_size, .halve_steps = false});
  std::vector<Clock::time_point> starts;
  for (auto& step : train) {
    starts.push_back(Clock::now());
    const auto& [images, labels] = step.batch();
    if (model.backward(step, torch::cross_entropy_loss(net->forward(images), labels))) {
      model.update(step);
    }
  }
  std::int64_t parameters = 0;
  for (const torch::Tensor& parameter : net->parameters()) parameters += parameter.numel();
  job.log(R"({{"step_seconds": {}, "parameters": {}}})",
          std::chrono::duration<double>(starts.back() - starts[warm_up]).count() / steps,
          parameters);
}

}  // namespace

int main(int argc, char** argv) {
  return limber::run([&](limber::Job& job) {
    if (argc != 4) throw limber::UsageError("usage: torch_bench MODEL STEPS MODE");
    time_steps(job, argv[1], std::stoi(argv[2]), argv[3]);
  });
}
