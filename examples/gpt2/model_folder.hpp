#pragma once

// A model as it is published: config.json, model.safetensors and the tokenizer's files.

#include <filesystem>

namespace torch::nn {
class Module;
}

namespace gpt2 {

inline constexpr const char* kConfigFile = "config.json";
inline constexpr const char* kWeightsFile = "model.safetensors";

/// False if the folder has no weights at all. Throws `limber::UsageError` if it has unusable ones.
[[nodiscard]] bool load_weights(torch::nn::Module& model, const std::filesystem::path& folder);

/// Where the trained model goes, with the config and the tokenizer of the folder that it came from.
class OutputFolder {
 public:
  /// Throws `limber::UsageError` if it cannot be written, so make it before training.
  OutputFolder(const std::filesystem::path& path, std::filesystem::path source);

  /// A new folder appears whole. In one that exists, each of the model's files is replaced whole.
  void write(const torch::nn::Module& model) const;

 private:
  [[nodiscard]] std::filesystem::path make_staging_folder() const;

  std::filesystem::path path_;
  std::filesystem::path source_;
};

}  // namespace gpt2
