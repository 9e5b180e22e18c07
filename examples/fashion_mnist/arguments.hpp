#pragma once

#include <cstdint>
#include <limber/runtime/loader_options.hpp>
#include <optional>
#include <string>

namespace fashion {

struct Arguments {
  int epochs = 5;
  std::optional<double> effective_epochs;
  limber::LoaderOptions loader{.batch_size = 32};
  std::uint64_t seed = 0;
  std::optional<std::int64_t> train_samples;
  std::string data = "/usr/share/datasets/fashion-mnist";
};

/// Fills `arguments`. Returns an exit code if there is nothing to run, as after --help.
std::optional<int> parse(int argc, char** argv, Arguments& arguments);

}  // namespace fashion
