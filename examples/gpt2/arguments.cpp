#include "arguments.hpp"

#include <CLI/CLI.hpp>
#include <cmath>
#include <limber/base/error.hpp>

namespace gpt2 {

std::optional<int> parse(int argc, char** argv, Arguments& args) {
  CLI::App app("Fine-tunes GPT-2 on a file of tokens, and prints its mean loss on them.");
  app.add_option("--model", args.model, "A folder with config.json, and maybe model.safetensors")
      ->required();
  app.add_option("--tokens", args.tokens, "Little-endian uint16, as text_to_tokens.py writes them")
      ->required();
  app.add_option("--output", args.output, "A folder for the trained model");
  app.add_option("--sequence-length", args.sequence_length, "By default the model's n_positions");
  app.option_defaults()->always_capture_default();
  app.add_option("--epochs", args.epochs, "Passes over the tokens; 0 only evaluates");
  app.add_option("--batch-size", args.loader.batch_size, "Sequences in a step, at first");
  app.add_option("--max-batch-size", args.loader.max_batch_size, "Lets the batch grow to this");
  app.add_option("--max-local-batch-size", args.loader.max_local_batch_size,
                 "Sequences in a micro-batch; a larger share is accumulated");
  app.add_option("--learning-rate", args.learning_rate, "AdamW's, before warm-up and decay");
  app.add_option("--device", args.device, "With cuda, each replica takes a GPU")
      ->check(CLI::IsMember({"cpu", "cuda"}));
  try {
    app.parse(argc, argv);
    if (args.epochs < 0) throw CLI::ValidationError("--epochs must be at least 0");
    if (!std::isfinite(args.learning_rate) || args.learning_rate < 0) {
      throw CLI::ValidationError("--learning-rate must be finite and at least 0");
    }
  } catch (const CLI::ParseError& error) {
    return app.exit(error) == 0 ? limber::exit_code::kFinished : limber::exit_code::kBadUsage;
  }
  return std::nullopt;
}

}  // namespace gpt2
