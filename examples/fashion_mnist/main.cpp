// An elastic trainer. The same binary runs alone, under `limber run`, or on a cluster.

#include <chrono>
#include <limber/limber.hpp>

#include "fashion_mnist/arguments.hpp"
#include "fashion_mnist/images.hpp"
#include "fashion_mnist/mlp.hpp"

namespace fashion {
namespace {

using Clock = std::chrono::steady_clock;

void train_and_report(limber::Job& job, const Arguments& args, const Images& train_set,
                      const Images& test_set) {
  std::chrono::duration<double> training{0};

  Mlp model(job.seed());
  Sgd sgd(model);
  const auto saved_model = job.track("model", model);  // restored here, saved while it lives
  const auto saved_sgd = job.track("optimizer", sgd);
  limber::Gradients grads(job, model.size(), {.zero_on_advance = false});

  limber::DataLoader train(job, "train", train_set, args.loader);  // {.batch_size = 32, ...}
  limber::EvalLoader test(job, "test", test_set, {.local_batch_size = 500});
  const auto accuracy = [&] {
    for (auto& step : test) step.add("correct", model.count_correct(step.batch()));
    return test.total("correct") / static_cast<double>(test.size());
  };

  for (const int epoch : args.effective_epochs ? job.effective_epochs(*args.effective_epochs)
                                               : job.epochs(args.epochs)) {
    const auto began = Clock::now();
    for (auto& step : train) {
      // The gradient of this micro-batch's mean loss, and a curve of that loss.
      step.scalar("loss", model.backward(step.batch(), grads.span()));
      if (step.reduce(grads)) {
        sgd.update(grads.span(), 0.005 * (1 - job.fraction_done()) * step.lr_factor());
      }
    }
    training += Clock::now() - began;
    const double share = accuracy();
    job.scalar("test accuracy", share);
    job.log("epoch {}: accuracy {:.4f}, batch size {}", epoch, share, train.batch_size());
  }

  job.log(R"({{"steps": {}, "samples": {}, "accuracy": {}, "test_samples": {}, "batch_size": {}, )"
          R"("weights_hash": "{:016x}", "train_seconds": {:.6f}}})",
          job.steps(), job.samples(), accuracy(), test.size(), train.batch_size(), model.hash(),
          training.count());
}

}  // namespace
}  // namespace fashion

int main(int argc, char** argv) {
  fashion::Arguments args;
  if (const auto exit_code = fashion::parse(argc, argv, args)) return *exit_code;
  try {
    // Outside the trainer, which is called again whenever replicas come or go.
    const fashion::Images train_set(args.data, "train", args.train_samples);
    const fashion::Images test_set(args.data, "t10k");
    return limber::run({.seed = args.seed}, [&](limber::Job& job) {
      fashion::train_and_report(job, args, train_set, test_set);
    });
  } catch (const limber::UsageError& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return limber::exit_code::kBadUsage;
  }
}
