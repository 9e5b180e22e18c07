// An elastic LibTorch trainer. It takes the arguments of fashion_mnist.

#include <torch/optim/adam.h>
#include <torch/utils.h>

#include <limber/torch.hpp>

#include "fashion_conv/net.hpp"
#include "fashion_mnist/arguments.hpp"
#include "fashion_mnist/images.hpp"

namespace fashion {
namespace {

constexpr double kLearningRate = 1e-3;

// A limber::Dataset whose batch is a pair of tensors: the images and their labels.
struct TensorImages {
  [[nodiscard]] std::int64_t size() const { return images.size(); }
  [[nodiscard]] auto fetch(std::span<const std::int64_t> indices) const {
    Batch batch = images.fetch(indices);
    const std::int64_t count = std::ssize(indices);
    return std::pair(torch::from_blob(batch.pixels.data(), {count, 1, 28, 28}).clone(),
                     torch::from_blob(batch.labels.data(), {count}, torch::kByte).to(torch::kLong));
  }

  Images images;
};

void train_and_report(limber::Job& job, const Arguments& args, const TensorImages& train_set,
                      const TensorImages& test_set) {
  torch::manual_seed(job.seed());
  auto net = make_conv_net();
  torch::optim::Adam adam(net->parameters(), kLearningRate);
  limber::TorchModel model(job, "net", *net, adam);

  limber::DataLoader train(job, "train", train_set, args.loader);
  limber::EvalLoader test(job, "test", test_set, {.local_batch_size = 100});
  const auto evaluate = [&] {
    const torch::NoGradGuard no_grad;
    net->eval();
    for (auto& step : test) {
      const auto& [images, labels] = step.batch();
      step.add("correct", net->forward(images).argmax(1).eq(labels).sum().item<std::int64_t>());
    }
    net->train();
    return test.total("correct") / static_cast<double>(test.size());
  };

  std::optional<double> accuracy;
  for (const int epoch : args.effective_epochs ? job.effective_epochs(*args.effective_epochs)
                                               : job.epochs(args.epochs)) {
    for (auto& step : train) {
      const auto& [images, labels] = step.batch();
      if (model.backward(step, torch::cross_entropy_loss(net->forward(images), labels))) {
        adam.param_groups()[0].options().set_lr(kLearningRate * (1 - job.fraction_done()));
        model.update(step);
      }
    }
    accuracy = evaluate();
    job.log("epoch {}: accuracy {:.4f}, batch size {}", epoch, *accuracy, train.batch_size());
  }
  job.log(R"({{"steps": {}, "samples": {}, "accuracy": {}, "batch_size": {}}})", job.steps(),
          job.samples(), accuracy ? *accuracy : evaluate(), train.batch_size());
}

}  // namespace
}  // namespace fashion

int main(int argc, char** argv) {
  fashion::Arguments args;
  args.loader.scaling = limber::scaling::adam();
  if (const auto exit_code = fashion::parse(argc, argv, args)) return *exit_code;
  try {
    // Outside the trainer, which is called again whenever replicas come or go.
    const fashion::TensorImages train_set{fashion::Images(args.data, "train", args.train_samples)};
    const fashion::TensorImages test_set{fashion::Images(args.data, "t10k")};
    return limber::run({.seed = args.seed}, [&](limber::Job& job) {
      fashion::train_and_report(job, args, train_set, test_set);
    });
  } catch (const limber::UsageError& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return limber::exit_code::kBadUsage;
  }
}
