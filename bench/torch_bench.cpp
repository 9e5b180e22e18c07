// usage: torch_bench mlp|conv|transformer STEPS BUCKET_MIB default|no-thread
//        torch_bench table STEPS MICRO_BATCHES sparse|dense|plain
// Times the steps of a LibTorch model at a local batch of 64. torch_ddp.py does the same under DDP.

#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/normalization.h>
#include <torch/optim/sgd.h>
#include <torch/utils.h>

#include <chrono>
#include <cmath>
#include <limber/torch.hpp>

#include "fashion_conv/net.hpp"

namespace {

constexpr std::int64_t kLocalBatch = 64;

torch::nn::Sequential make_mlp() {
  namespace nn = torch::nn;
  return nn::Sequential(nn::Flatten(), nn::Linear(784, 256), nn::ReLU(), nn::Linear(256, 10));
}

constexpr std::int64_t kTokens = 7;  // an image's, of four rows each
constexpr std::int64_t kWidth = 256;
constexpr std::int64_t kHeads = 4;

struct Block : torch::nn::Module {
  torch::Tensor forward(torch::Tensor x) {
    const auto heads = split(norm1(x)).view({-1, kTokens, 3, kHeads, kWidth / kHeads});
    const auto parts = heads.permute({2, 0, 3, 1, 4}).unbind();
    const auto scores = parts[0].matmul(parts[1].transpose(2, 3)) / std::sqrt(kWidth / kHeads);
    x = x + merge(scores.softmax(-1).matmul(parts[2]).transpose(1, 2).flatten(2));
    return x + down(torch::gelu(up(norm2(x))));
  }

  template <class Layer, class... Options>
  Layer add(const Options&... options) {
    return register_module(std::to_string(children().size()), Layer(options...));
  }

  torch::nn::LayerNorm norm1 = add<torch::nn::LayerNorm>(std::vector{kWidth});
  torch::nn::Linear split = add<torch::nn::Linear>(kWidth, 3 * kWidth);
  torch::nn::Linear merge = add<torch::nn::Linear>(kWidth, kWidth);
  torch::nn::LayerNorm norm2 = add<torch::nn::LayerNorm>(std::vector{kWidth});
  torch::nn::Linear up = add<torch::nn::Linear>(kWidth, 4 * kWidth);
  torch::nn::Linear down = add<torch::nn::Linear>(4 * kWidth, kWidth);
};

torch::nn::Sequential make_transformer() {
  namespace nn = torch::nn;
  nn::Sequential net(nn::Flatten(), nn::Unflatten(1, std::vector{kTokens, 784 / kTokens}),
                     nn::Linear(784 / kTokens, kWidth));
  for (int layer = 0; layer < 4; ++layer) net->push_back(std::make_shared<Block>());
  net->push_back(nn::Flatten());
  net->push_back(nn::Linear(kTokens * kWidth, 10));
  return net;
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

void time_steps(limber::Job& job, const std::string& name, int steps,
                const limber::TorchOptions& options) {
  using Clock = std::chrono::steady_clock;
  torch::set_num_threads(1);
  torch::manual_seed(job.rank());
  auto net = name == "mlp"    ? make_mlp()
             : name == "conv" ? fashion::make_conv_net()
                              : make_transformer();
  torch::optim::SGD sgd(net->parameters(), torch::optim::SGDOptions(1e-4).momentum(0.9));
  limber::TorchModel model(job, "net", *net, sgd, options);

  const std::int64_t batch_size = kLocalBatch * job.replicas();
  const int warm_up = steps / 4;
  const Noise data{.samples = batch_size * (warm_up + steps + 1)};
  limber::DataLoader train(job, "train", data, {.batch_size = batch_size});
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

// A regression on bags of 16 words out of 500,000. The plain loop is sparse, and has no TorchModel.
void time_table(limber::Job& job, int steps, int micro_batches, const std::string& mode) {
  using Clock = std::chrono::steady_clock;
  constexpr std::int64_t kWords = 500'000;
  torch::set_num_threads(1);
  torch::nn::Embedding words(torch::nn::EmbeddingOptions(kWords, 64).sparse(mode != "dense"));
  const auto loss = [&](std::int64_t samples) {
    return words(torch::randint(kWords, {samples, 16})).mean(1).square().mean();
  };
  torch::optim::SGD sgd(words->parameters(), 0.1);
  std::vector<Clock::time_point> ends;
  if (mode == "plain") {
    while (std::ssize(ends) < steps) {
      sgd.zero_grad();
      for (int part = 0; part < micro_batches; ++part) loss(kLocalBatch / micro_batches).backward();
      sgd.step();
      ends.push_back(Clock::now());
    }
  } else {
    limber::TorchModel model(job, "words", *words, sgd);
    const std::int64_t batch_size = kLocalBatch * job.replicas();
    const Noise data{.samples = batch_size * steps};
    limber::DataLoader train(
        job, "train", data,
        {.batch_size = batch_size, .max_local_batch_size = kLocalBatch / micro_batches});
    for (auto& step : train) {
      if (!model.backward(step, loss(step.size()))) continue;
      model.update(step);
      ends.push_back(Clock::now());
    }
  }
  const int warm_up = steps / 4;
  job.log(
      R"({{"step_seconds": {}}})",
      std::chrono::duration<double>(ends.back() - ends[warm_up]).count() / (steps - 1 - warm_up));
}

}  // namespace

int main(int argc, char** argv) {
  return limber::run([&](limber::Job& job) {
    if (argc != 5) throw limber::UsageError("usage: torch_bench MODEL STEPS BUCKET_MIB MODE");
    if (std::string_view(argv[1]) == "table") {
      return time_table(job, std::stoi(argv[2]), std::stoi(argv[3]), argv[4]);
    }
    limber::TorchOptions options{.bucket_bytes = std::stoul(argv[3]) << 20};
    if (std::string_view(argv[4]) == "no-thread") options.overlap = false;
    time_steps(job, argv[1], std::stoi(argv[2]), options);
  });
}
