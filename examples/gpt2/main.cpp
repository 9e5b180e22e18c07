// Fine-tunes a published GPT-2 on a file of tokens, on the CPU or on GPUs.

#include <torch/utils.h>

#include <cmath>
#include <limber/torch.hpp>

#include "arguments.hpp"
#include "model_folder.hpp"
#include "training.hpp"

namespace gpt2 {
namespace {

constexpr double kWarmUpShare = 0.05;
constexpr std::int64_t kStepsBetweenLogLines = 20;
constexpr std::int64_t kTokensEvaluatedAtOnce = 1024;

// Rises over the warm-up and falls to zero, both by samples, so a changing batch does not bend it.
double schedule(double done_before_step, double share_of_step) {
  const double warmed_up = (done_before_step + share_of_step) / kWarmUpShare;
  return std::min(1.0, warmed_up) * (1 - done_before_step);
}

void train(limber::Job& job, const Arguments& args, Model& net, TokenFile& tokens,
           torch::Device device) {
  const double samples = static_cast<double>(tokens.size()) * args.epochs;
  torch::optim::AdamW adamw = make_optimizer(net, args.learning_rate);
  const bool adapts = args.loader.max_batch_size.has_value();
  limber::TorchModel model(job, "model", net, adamw, {.precondition_noise = adapts});
  limber::DataLoader loader(job, "train", tokens, args.loader);

  for (const int epoch : job.epochs(args.epochs)) {
    for (auto& step : loader) {
      const torch::Tensor loss = training_loss(net, to_device(step.batch(), device));
      if (!model.backward(step, loss)) continue;

      const double share = static_cast<double>(step.batch_size()) / samples;
      const double rate = args.learning_rate * schedule(job.fraction_done(), share);
      for (auto& group : adamw.param_groups()) group.options().set_lr(rate);
      clip_gradients(adamw);
      model.update(step);

      if (step.number() == 1 || step.number() % kStepsBetweenLogLines == 0) {
        const auto value = loss.item<double>();  // waits for the GPU
        job.scalar("loss", value);
        job.log("step {}: loss {:.3f}, epoch {}, batch size {}", step.number(), value, epoch,
                step.batch_size());
      }
    }
  }
}

// In float32, and without dropout.
double mean_loss(limber::Job& job, Model& net, TokenFile& tokens, torch::Device device) {
  const torch::NoGradGuard no_grad;
  net.eval();
  const std::int64_t length = tokens.sequence_length();
  const std::int64_t batch = std::max<std::int64_t>(1, kTokensEvaluatedAtOnce / length);
  limber::EvalLoader loader(job, "evaluation", tokens, {.local_batch_size = batch});
  for (auto& step : loader) {
    const torch::Tensor losses = net.token_losses(to_device(step.batch(), device));
    step.add("loss", losses.sum(torch::kDouble).item<double>());
  }
  return loader.total("loss") / static_cast<double>(tokens.size() * length);
}

Model allocate(const Config& config) {
  try {
    return Model(config);
  } catch (const c10::Error& error) {
    throw limber::UsageError(fmt::format("the model that {} describes cannot be made: {}",
                                         kConfigFile, error.what_without_backtrace()));
  }
}

void fine_tune(limber::Job& job, const Arguments& args, const Config& config, TokenFile& tokens) {
  const torch::Device device = choose_device(job, args.device);
  std::optional<OutputFolder> output;
  if (args.output && job.rank() == 0) output.emplace(*args.output, args.model);

  Model net = allocate(config);
  if (!job.resumed() && !load_weights(net, args.model)) {
    job.log("'{}' has no {}, so the job starts from random weights", args.model.string(),
            kWeightsFile);
    torch::manual_seed(job.seed());
    net.randomize();
  }
  net.to(device);

  train(job, args, net, tokens, device);
  const double loss = mean_loss(job, net, tokens, device);
  if (!std::isfinite(loss)) throw limber::Error(fmt::format("the model's loss is {}", loss));
  if (output) output->write(net);
  job.log(R"({{"steps": {}, "loss": {}}})", job.steps(), loss);
}

}  // namespace
}  // namespace gpt2

int main(int argc, char** argv) {
  gpt2::Arguments args;
  if (const auto exit_code = gpt2::parse(argc, argv, args)) return *exit_code;
  try {
    // Outside the trainer, which is called again whenever replicas come or go.
    const gpt2::Config config = gpt2::read_config(args.model / gpt2::kConfigFile);
    gpt2::TokenFile tokens(args.tokens, args.sequence_length.value_or(config.n_positions), config);
    return limber::run([&](limber::Job& job) { gpt2::fine_tune(job, args, config, tokens); });
  } catch (const limber::UsageError& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return limber::exit_code::kBadUsage;
  }
}
