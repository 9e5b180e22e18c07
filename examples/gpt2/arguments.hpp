#pragma once

#include <cstdint>
#include <filesystem>
#include <limber/runtime/loader_options.hpp>
#include <optional>
#include <string>

namespace gpt2 {

struct Arguments {
  std::filesystem::path model;
  std::filesystem::path tokens;
  std::optional<std::filesystem::path> output;
  std::optional<std::int64_t> sequence_length;
  int epochs = 1;
  double learning_rate = 1e-4;
  std::string device = "cpu";
  limber::LoaderOptions loader{.batch_size = 8, .scaling = limber::scaling::adam()};
};

/// Returns an exit code if the program should end instead of training.
std::optional<int> parse(int argc, char** argv, Arguments& args);

}  // namespace gpt2
