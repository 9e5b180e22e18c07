// A character-level language model. Its samples are the lines of a text file, so they differ in
// length, and the loss is a mean over tokens.

#include <CLI/CLI.hpp>
#include <cereal/types/string.hpp>
#include <limber/limber.hpp>

#include "corpus.hpp"
#include "model.hpp"

namespace char_lm {
namespace {

struct Arguments {
  std::string text;
  double epochs = 10;
  limber::LoaderOptions loader{.batch_size = 8, .scaling = limber::scaling::adam()};
};

void train_model(limber::Job& job, const Arguments& args, const Corpus& corpus) {
  auto alphabet = corpus.alphabet;
  const auto saved_alphabet = job.track("alphabet", alphabet);
  if (alphabet != corpus.alphabet) throw limber::UsageError("this job began on another text");

  Model model(corpus.alphabet.size(), job.seed());
  Adam adam(model.weights().size());
  const auto saved_model = job.track("model", model);
  const auto saved_adam = job.track("optimizer", adam);
  limber::Gradients grads(job, model.weights().size());

  limber::DataLoader train(job, "train", corpus.train, args.loader);
  limber::EvalLoader held_out(job, "held-out", corpus.held_out, {.local_batch_size = 64});
  const auto bits_per_character = [&] {
    for (auto& step : held_out) {
      step.add("bits", model.bits(step.batch()));
      step.add("tokens", count_tokens(step.batch()));
    }
    return held_out.total("bits") / held_out.total("tokens");
  };

  for (const int epoch : job.effective_epochs(args.epochs)) {
    for (auto& step : train) {
      const auto tokens = static_cast<double>(count_tokens(step.batch()));
      step.set_weight(tokens);
      const double bits = model.backward(step.batch(), grads.span());  // of the mean over tokens
      step.scalar("bits per character", bits / tokens);
      if (step.reduce(grads)) {
        adam.update(model.weights(), grads.span(),
                    0.02 * (1 - job.fraction_done()) * step.lr_factor(), step.gain(),
                    job.progress());
      }
    }
    job.log("epoch {}: {:.3f} bits per character, batch size {}", epoch, bits_per_character(),
            train.batch_size());
  }
  job.log("held out: {:.6f} bits per character", bits_per_character());
  job.log("sample: {}", corpus.spell(model.sample(job.seed())));
}

}  // namespace
}  // namespace char_lm

int main(int argc, char** argv) {
  char_lm::Arguments args;
  CLI::App app("Trains a character-level language model on the lines of a text file.");
  app.option_defaults()->always_capture_default();
  app.add_option("text", args.text, "A UTF-8 file; every tenth line is held out")->required();
  app.add_option("--effective-epochs", args.epochs, "Training, in epochs at the first batch size");
  app.add_option("--batch-size", args.loader.batch_size, "Lines in a step, at first");
  app.add_option("--max-batch-size", args.loader.max_batch_size, "Lets the batch grow to this");
  app.add_option("--max-local-batch-size", args.loader.max_local_batch_size,
                 "Lines in a micro-batch; a larger share is accumulated");
  try {
    app.parse(argc, argv);
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? limber::exit_code::kFinished : limber::exit_code::kBadUsage;
  }
  try {
    // Outside the trainer, which is called again whenever replicas come or go.
    const char_lm::Corpus corpus = char_lm::read_corpus(args.text);
    return limber::run([&](limber::Job& job) { char_lm::train_model(job, args, corpus); });
  } catch (const limber::UsageError& error) {
    fmt::print(stderr, "error: {}\n", error.what());
    return limber::exit_code::kBadUsage;
  }
}
