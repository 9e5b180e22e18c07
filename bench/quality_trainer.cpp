// usage: quality_trainer convnet|transformer FOLDER adam|adascale_sqrt SEED RATE STEPS HELD_OUT
//                        REFERENCE_BATCH BATCH MAX_BATCH
// Trains for the progress of STEPS steps at the reference batch, and prints the loss on HELD_OUT
// samples at several points. FOLDER has Fashion-MNIST, or the token files "train" and "held-out".

#include <torch/optim/adam.h>
#include <torch/utils.h>

#include <chrono>
#include <limber/torch.hpp>

#include "fashion_conv/net.hpp"
#include "fashion_mnist/images.hpp"
#include "gpt2/training.hpp"

namespace {

using Clock = std::chrono::steady_clock;

constexpr double kWarmUpShare = 0.05;
constexpr std::array kEvaluatedPercents{60, 80, 90};  // and at the end

struct Arguments {
  explicit Arguments(const std::vector<std::string>& words)
      : model(words[0]),
        folder(words[1]),
        seed(std::stoull(words[3])),
        rate(std::stod(words[4])),
        steps(std::stod(words[5])),
        held_out(std::stoll(words[6])),
        loader{.batch_size = std::stoll(words[8]),
               .max_batch_size = std::stoll(words[9]),
               .reference_batch_size = std::stoll(words[7]),
               .scaling = words[2] == "adam" ? limber::scaling::adam()
                                             : limber::scaling::adascale_sqrt()} {}

  static constexpr int kCount = 10;

  std::string model;
  std::filesystem::path folder;
  std::uint64_t seed;
  double rate;
  double steps;
  std::int64_t held_out;
  limber::LoaderOptions loader;
};

// That of examples/fashion_conv.
struct Convnet {
  explicit Convnet(const Arguments& args)
      : train(args.folder, "train"), held_out(args.folder, "t10k", args.held_out) {
    for (torch::Tensor& parameter : net.parameters()) {
      // In this layout the CPU's kernels are faster.
      if (parameter.dim() == 4) parameter.set_data(parameter.to(at::MemoryFormat::ChannelsLast));
    }
  }

  torch::Tensor loss(fashion::Batch& batch) {
    const std::int64_t count = std::ssize(batch.labels);
    return torch::cross_entropy_loss(
        layers->forward(torch::from_blob(batch.pixels.data(), {count, 1, 28, 28})),
        torch::from_blob(batch.labels.data(), {count}, torch::kByte).to(torch::kLong));
  }
  void clip() const {}

  fashion::Images train;
  fashion::Images held_out;
  torch::nn::Sequential layers = fashion::make_conv_net();
  torch::nn::Module& net = *layers;
  torch::optim::Adam optimizer{net.parameters()};
};

// That of examples/gpt2, over ASCII.
struct Transformer {
  explicit Transformer(const Arguments& args)
      : train(args.folder / "train", kConfig.n_positions, kConfig),
        held_out(args.folder / "held-out", kConfig.n_positions, kConfig) {
    net.randomize();
  }

  [[nodiscard]] torch::Tensor loss(const gpt2::Sequences& batch) const {
    return gpt2::training_loss(net, gpt2::to_device(batch, torch::kCPU));
  }
  void clip() const { gpt2::clip_gradients(optimizer); }

  static constexpr gpt2::Config kConfig{.vocab_size = 128,
                                        .n_positions = 32,
                                        .n_embd = 32,
                                        .n_layer = 2,
                                        .n_head = 2,
                                        .activation_function = gpt2::Activation::kGelu,
                                        .embd_pdrop = 0,
                                        .attn_pdrop = 0,
                                        .resid_pdrop = 0,
                                        .initializer_range = 0.1};  // GPT-2's, scaled to this width

  gpt2::TokenFile train;
  gpt2::TokenFile held_out;
  gpt2::Model net{kConfig};
  torch::optim::AdamW optimizer = gpt2::make_optimizer(net, 0);
};

template <class Task>
void train(limber::Job& job, const Arguments& args) {
  torch::manual_seed(job.seed());
  Task task(args);
  limber::TorchModel model(job, "net", task.net, task.optimizer);
  limber::DataLoader loader(job, "train", task.train, args.loader);
  limber::EvalLoader held_out(job, "held-out", task.held_out, {.local_batch_size = 50});

  std::string curve;
  std::chrono::duration<double> trained{};
  Clock::time_point resumed = Clock::now();
  const auto evaluate = [&](int percent) {
    trained += Clock::now() - resumed;
    const torch::NoGradGuard no_grad;
    task.net.eval();
    for (auto& step : held_out) {
      step.add("loss", task.loss(step.batch()).mul(step.size()).template item<double>());
    }
    task.net.train();
    curve +=
        fmt::format(R"("loss {0}": {1}, "seconds {0}": {2}, )", percent,
                    held_out.total("loss") / static_cast<double>(held_out.size()), trained.count());
    resumed = Clock::now();
  };

  const double samples = args.steps * static_cast<double>(*args.loader.reference_batch_size);
  std::span<const int> due = kEvaluatedPercents;
  for ([[maybe_unused]] const int epoch :
       job.effective_epochs(samples / static_cast<double>(task.train.size()))) {
    for (auto& step : loader) {
      if (!model.backward(step, task.loss(step.batch()))) continue;
      const double warmth = (job.progress() + step.gain()) / (kWarmUpShare * args.steps);
      const double rate = args.rate * std::min(1.0, warmth) * (1 - job.fraction_done());
      for (auto& group : task.optimizer.param_groups()) group.options().set_lr(rate);
      task.clip();
      model.update(step);
      step.commit();
      for (; !due.empty() && 100 * job.fraction_done() >= due.front(); due = due.subspan(1)) {
        evaluate(due.front());
      }
    }
  }
  evaluate(100);
  job.log(R"({{{}"steps": {}, "batch_size": {}}})", curve, job.steps(), loader.batch_size());
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 1 + Arguments::kCount) {
    fmt::print(stderr, "usage: see bench/quality_trainer.cpp, or run scripts/bench quality\n");
    return limber::exit_code::kBadUsage;
  }
  const Arguments args({argv + 1, argv + argc});
  torch::set_num_threads(1);
  return limber::run({.seed = args.seed}, [&](limber::Job& job) {
    args.model == "convnet" ? train<Convnet>(job, args) : train<Transformer>(job, args);
  });
}
