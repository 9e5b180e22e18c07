#pragma once

#include <cstdint>
#include <filesystem>

namespace gpt2 {

enum class Activation { kGelu, kTanhGelu, kRelu };

/// The fields of config.json that change the maths. The defaults are GPT-2 small's.
struct Config {
  std::int64_t vocab_size = 50257;
  std::int64_t n_positions = 1024;
  std::int64_t n_embd = 768;
  std::int64_t n_layer = 12;
  std::int64_t n_head = 12;
  std::int64_t n_inner = 4 * n_embd;
  Activation activation_function = Activation::kTanhGelu;
  double embd_pdrop = 0.1;
  double attn_pdrop = 0.1;
  double resid_pdrop = 0.1;
  double layer_norm_epsilon = 1e-5;
  double initializer_range = 0.02;
  bool scale_attn_weights = true;
  bool scale_attn_by_inverse_layer_idx = false;
  bool tie_word_embeddings = true;
};

/// Throws a `limber::UsageError` that names any field which the model cannot honour.
Config read_config(const std::filesystem::path& file);

/// Copies all of a config.json, but says that the weights are those of a float32 language model.
void copy_config(const std::filesystem::path& from, const std::filesystem::path& to);

}  // namespace gpt2
