#include "fashion_mnist/arguments.hpp"

#include <CLI/CLI.hpp>
#include <limber/base/error.hpp>

namespace fashion {

std::optional<int> parse(int argc, char** argv, Arguments& arguments) {
  CLI::App app("Trains a classifier on Fashion-MNIST, on any number of replicas.");
  limber::LoaderOptions& loader = arguments.loader;
  auto* epochs = app.add_option("--epochs", arguments.epochs, "Passes over the data (5)");
  app.add_option("--effective-epochs", arguments.effective_epochs,
                 "Train as much as this many epochs at the reference batch size would")
      ->excludes(epochs);
  app.add_option("--batch-size", loader.batch_size, "The global batch, or the first one (32)");
  app.add_option("--max-batch-size", loader.max_batch_size, "Adapt the batch, up to this size");
  app.add_option("--max-local-batch-size", loader.max_local_batch_size,
                 "Accumulate micro-batches of at most this size");
  app.add_option("--reference-batch-size", loader.reference_batch_size,
                 "The batch that the learning rate is for (the first batch)");
  app.add_option("--seed", arguments.seed, "For the first weights and the shuffle (0)");
  app.add_option("--train-samples", arguments.train_samples, "Use only this many training images");
  app.add_option("--data", arguments.data, "The folder of the IDX files")->capture_default_str();
  try {
    app.parse(argc, argv);
    return std::nullopt;
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? limber::exit_code::kFinished : limber::exit_code::kBadUsage;
  }
}

}  // namespace fashion
